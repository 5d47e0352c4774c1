"""A mixture of experts: a feed-forward sublayer of routed experts, with or without a shared expert."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.config import ExpertSizes
from jinfer.models.layers.base import KVTypes, SublayerSpec
from jinfer.models.layers.mlp import MLP, MLPSpec
from jinfer.models.sharding import ShardAxis, by_inputs, by_outputs
from jinfer.models.tensors import TensorScope
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project, project_gated
from jinfer.ops.matrix import NO_NORM, ExpertWeights, Linear, RMSNorm, WeightMatrix
from jinfer.ops.moe import Experts, add_moe, moe_output
from jinfer.ops.op_spec import EXPERTS, OpSpec


class MoE(struct.PyTreeNode):
    norm: RMSNorm
    routers: list[Linear]  # for the routed experts, and for any shared one
    gate_up: list[WeightMatrix]  # the experts' gate and up matrices, or one that has both for each expert
    down: WeightMatrix
    shared: MLP | None  # it has no norm of its own
    top_k: int = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Computes x + sum over the chosen e of p_e expert_e(x) + sigmoid(s) shared(x) for x [T, D]."""
        return add_moe(*self._op_inputs(x, rows))

    def mix(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Computes the same sum without x."""
        return moe_output(*self._op_inputs(x, rows))

    @property
    def experts(self) -> Experts:
        """The routed experts, with the width that this device holds of each."""
        width = self.routers[0].weight.shape[1]
        hidden_width = self.down.shape[1]
        is_fused = len(self.gate_up) == 1
        gate = ExpertWeights(self.gate_up[0], hidden_width)
        up = ExpertWeights(self.gate_up[-1], hidden_width, first_row=hidden_width if is_fused else 0)
        return Experts(gate, up, ExpertWeights(self.down, width), self.top_k)

    def _op_inputs(self, x: jax.Array, rows: BatchRows) -> tuple[Any, ...]:
        if self.shared is None:  # the op then adds zeros in its place
            (logits,) = project(x, self.norm, self.routers, rows)
            return x, self.norm, logits, self.experts, jnp.zeros_like(x), jnp.zeros((len(x), 1), x.dtype), rows
        logits, shared_logit = project(x, self.norm, self.routers, rows)
        hidden = project_gated(x, self.norm, self.shared.gate, self.shared.up, rows)
        (shared,) = project(hidden, NO_NORM, [self.shared.down], rows)
        return x, self.norm, logits, self.experts, shared, shared_logit, rows


@dataclass(frozen=True)
class MoESpec(SublayerSpec):
    """Describes an MoE in which each token weights the experts that it uses by the softmax of their logits."""

    sizes: ExpertSizes
    shared_width: int = 0  # of the shared expert, or 0 without one
    norm: str | None = "ffn_norm"  # the name of the input's norm

    def tensors(self, scope: TensorScope) -> MoE:
        width = scope.config.width
        hidden = ShardAxis("columns of an expert", self.sizes.width)
        if "ffn_gate_up_exps.weight" in scope:
            shape = self.sizes.count, 2 * self.sizes.width, width
            gate_up = [scope.matrix("ffn_gate_up_exps.weight", *shape, sharding=by_outputs(hidden, hidden))]
        else:
            shape = self.sizes.count, self.sizes.width, width
            names = "ffn_gate_exps.weight", "ffn_up_exps.weight"
            gate_up = [scope.matrix(name, *shape, sharding=by_outputs(hidden)) for name in names]
        down = scope.matrix(
            "ffn_down_exps.weight", self.sizes.count, width, self.sizes.width, sharding=by_inputs(hidden)
        )
        routers = [scope.linear("ffn_gate_inp", self.sizes.count, width)]
        shared = None
        if self.shared_width:
            routers.append(Linear(scope.matrix("ffn_gate_inp_shexp.weight", width)))
            # Devices sum the shared expert's results together with those of the routed experts.
            shared = MLPSpec(self.shared_width, norm=None).tensors(scope, suffix="_shexp", collective=None)
        return MoE(scope.norm(self.norm, width), routers, gate_up, down, shared, self.sizes.used)

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        return [EXPERTS]
