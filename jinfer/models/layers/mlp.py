"""The dense feed-forward network, with SwiGLU."""

from dataclasses import dataclass

import jax
from flax import struct

from jinfer.models.layers.base import SublayerSpec
from jinfer.models.sharding import ShardAxis, by_inputs, by_outputs
from jinfer.models.tensors import TensorScope
from jinfer.ops.batch import BatchRows
from jinfer.ops.collectives import Collective
from jinfer.ops.linear import add_projection, project_gated
from jinfer.ops.matrix import Linear, RMSNorm


class MLP(struct.PyTreeNode):
    norm: RMSNorm
    gate: Linear
    up: Linear
    down: Linear

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Computes x + down(silu(gate(x)) * up(x)) for x [T, D]."""
        hidden = project_gated(x, self.norm, self.gate, self.up, rows, next_layer=self.down)
        return add_projection(x, hidden, self.down, rows)


@dataclass(frozen=True)
class MLPSpec(SublayerSpec):
    """Describes an MLP. Its projections have biases where the file has them."""

    hidden_width: int
    norm: str | None = "ffn_norm"  # the name of the input's norm

    def tensors(self, scope: TensorScope, suffix: str = "", collective: Collective | None = Collective.SUM) -> MLP:
        """Gives the MLP's tensors. A shared expert has a `suffix` to its names, and no `collective` of its own."""
        width = scope.config.width
        hidden = ShardAxis("feed-forward columns", self.hidden_width)
        return MLP(
            norm=scope.norm(self.norm, width),
            gate=scope.linear(f"ffn_gate{suffix}", self.hidden_width, width, by_outputs(hidden)),
            up=scope.linear(f"ffn_up{suffix}", self.hidden_width, width, by_outputs(hidden)),
            down=scope.linear(f"ffn_down{suffix}", width, self.hidden_width, by_inputs(hidden, collective)),
        )
