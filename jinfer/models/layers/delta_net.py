"""The gated delta net: linear attention, with a recurrent state in place of a KV cache."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.config import DeltaSizes
from jinfer.models.layers.base import CacheSize, KVTypes, MixerSpec
from jinfer.models.sharding import ShardAxis, ValueHeadAxis, by_inputs, by_outputs
from jinfer.models.tensors import TensorScope
from jinfer.ops import op_spec
from jinfer.ops.batch import Batch
from jinfer.ops.delta import DeltaNetState, DeltaRule, delta_net
from jinfer.ops.linear import add_projection, project
from jinfer.ops.matrix import Linear, RMSNorm
from jinfer.ops.op_spec import OpSpec


class DeltaNet(struct.PyTreeNode):
    """A Gated DeltaNet: linear attention, which keeps a recurrent state in place of a KV cache."""

    norm: RMSNorm
    inputs: list[Linear]  # to the queries, keys and values together; to the gate; to beta; and to alpha
    whole_rule: DeltaRule  # its count of key heads is that of all devices together
    output: Linear

    def __call__(self, x: jax.Array, state: DeltaNetState, batch: Batch, rotation: None) -> tuple[Any, ...]:
        """Computes x + output(norm(S' q) * silu(gate)) for x [T, D], where S moves towards k v' at each token."""
        mixed, *state_and_inputs = self.mix(x, state, batch, rotation)
        return add_projection(x, mixed, self.output, batch.rows), *state_and_inputs

    def mix(self, x: jax.Array, state: DeltaNetState, batch: Batch, rotation: None) -> tuple[Any, ...]:
        """Gives the heads' results before the output projection, the new state, and the inputs that advanced it."""
        qkv, gate, beta, alpha = project(x, self.norm, self.inputs, batch.rows)
        mixed, state = delta_net(qkv, gate, beta, alpha, self.rule, state, batch, next_layer=self.output)
        return mixed, state, qkv, beta, alpha

    @property
    def rule(self) -> DeltaRule:
        """The recurrence of the heads that this device holds."""
        channels, values, value_heads, _ = (linear.weight.shape[0] for linear in self.inputs)
        head_size = values // value_heads
        return self.whole_rule.replace(key_heads=(channels - values) // (2 * head_size))


@dataclass(frozen=True)
class DeltaNetSpec(MixerSpec):
    """Describes a gated delta net."""

    sizes: DeltaSizes
    sigmoid_gate: bool = False  # rather than SiLU
    norm: str | None = "attn_norm"  # the name of the input's norm

    def tensors(self, scope: TensorScope) -> DeltaNet:
        width = scope.config.width
        sizes = self.sizes
        keys = ShardAxis("delta-net key heads", sizes.key_heads, sizes.head_size)
        values = ValueHeadAxis("delta-net value heads", sizes.value_heads, sizes.head_size, key_heads=sizes.key_heads)
        heads = by_outputs(ValueHeadAxis(values.name, sizes.value_heads, key_heads=sizes.key_heads))
        channels = by_outputs(keys, keys, values)
        norm = scope.norm(self.norm, width)
        inputs = scope.linears({"attn_qkv": channels, "attn_gate": by_outputs(values)}, width, fused="attn_qkv_gate")
        inputs += scope.linears({"ssm_beta": heads, "ssm_alpha": heads}, width, fused="ssm_beta_alpha")
        rule = DeltaRule(
            convolution=scope.floats(
                "ssm_conv1d.weight", sizes.channels, sizes.taps, sharding=channels, transposed=True
            ),
            decay=scope.floats("ssm_a", sizes.value_heads, sharding=heads),
            alpha_bias=scope.floats("ssm_dt.bias", sizes.value_heads, sharding=heads),
            norm=scope.norm("ssm_norm", sizes.head_size),
            key_heads=sizes.key_heads,
            sigmoid_gate=self.sigmoid_gate,
        )
        return DeltaNet(norm, inputs, rule, scope.linear("ssm_out", width, values.length, by_inputs(values)))

    def cache_shapes(self, size: CacheSize) -> DeltaNetState:
        sizes = self.sizes
        shape_of: Any = jax.ShapeDtypeStruct
        windows = size.slots, sizes.taps - 1, sizes.channels // size.devices
        matrices = size.slots, sizes.value_heads // size.devices, sizes.head_size, sizes.head_size
        return DeltaNetState(shape_of(windows, jnp.float32), shape_of(matrices, jnp.float32))

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        return [op_spec.delta(self.sizes.head_size, self.sizes.taps)]
