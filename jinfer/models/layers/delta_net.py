"""The gated delta net, a mixer with recurrent state in place of keys and values."""

from typing import Any

import jax
from flax import struct

from jinfer.models.config import DeltaSizes
from jinfer.models.layers.dense import load_input_norm
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import Batch
from jinfer.ops.delta import DeltaNetState, DeltaRule, delta_net
from jinfer.ops.linear import add_projection, project
from jinfer.ops.matrix import Linear, RMSNorm
from jinfer.ops.rope import Rotation


class DeltaNet(struct.PyTreeNode):
    norm: RMSNorm
    inputs: list[Linear]
    rule: DeltaRule
    output: Linear

    def __call__(self, x: jax.Array, states: DeltaNetState, batch: Batch, rotation: Rotation) -> tuple[Any, ...]:
        """x [T, D] -> x + output(norm(S' q) * silu(gate)), where S moves towards k v' at each token."""
        mixed, *left = self.mix(x, states, batch, rotation)
        return add_projection(x, mixed, self.output, batch.rows), *left

    def mix(self, x: jax.Array, states: DeltaNetState, batch: Batch, _: Rotation) -> tuple[Any, ...]:
        qkv, gate, beta, alpha = project(x, self.norm, self.inputs, batch.rows)
        mixed, states = delta_net(qkv, gate, beta, alpha, self.rule, states, batch)
        return mixed, states, qkv, beta, alpha


def load_delta_net(
    source: WeightLoader, prefix: str, sizes: DeltaSizes, norm: str | None = "attn_norm", sigmoid_gate: bool = False
) -> DeltaNet:
    width, heads, values = source.config.width, sizes.value_heads, sizes.value_heads * sizes.head_size
    input_norm = load_input_norm(source, prefix, norm)
    qkv, gate = source.denses(prefix, {"attn_qkv": sizes.channels, "attn_gate": values}, width, "attn_qkv_gate")
    return DeltaNet(
        norm=input_norm,
        inputs=[qkv, gate, *source.denses(prefix, {"ssm_beta": heads, "ssm_alpha": heads}, width, "ssm_beta_alpha")],
        rule=DeltaRule(
            convolution=source.floats(f"{prefix}.ssm_conv1d.weight", sizes.channels, sizes.taps),
            decay=source.floats(f"{prefix}.ssm_a", heads),
            alpha_bias=source.floats(f"{prefix}.ssm_dt.bias", heads),
            norm=source.norm(f"{prefix}.ssm_norm", sizes.head_size),
            key_heads=(qkv.weight.shape[0] - gate.weight.shape[0]) // (2 * sizes.head_size),
            sigmoid_gate=sigmoid_gate,
        ),
        output=source.dense(f"{prefix}.ssm_out", width, values),
    )
