"""Grouped-query attention over a paged KV cache."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
from flax import struct

from jinfer.models.config import Config
from jinfer.models.layers.base import CacheSize, KVTypes, MixerSpec
from jinfer.models.layers.rope import RopeSpec
from jinfer.models.sharding import KVHeadAxis, ShardAxis, by_inputs, by_outputs
from jinfer.models.tensors import TensorScope
from jinfer.ops import op_spec
from jinfer.ops.attention import CAUSAL, AttentionMask, attend, store_kv
from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import KVCache, kv_cache_shapes
from jinfer.ops.linear import add_projection, project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.ops.op_spec import OpSpec
from jinfer.ops.rope import Rotation

_kv_cache_shapes = functools.lru_cache(maxsize=8)(kv_cache_shapes)  # which traces, and most layers are alike


class Attention(struct.PyTreeNode):
    """Grouped-query attention over the paged KV cache, with its input norm and its residual connection."""

    norm: RMSNorm
    qkv: list[Linear]
    head_norms: tuple[RMSNorm, RMSNorm]  # of queries and of keys
    output: Linear
    gated: bool = struct.field(pytree_node=False)
    mask: AttentionMask = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation) -> tuple[jax.Array, KVCache]:
        """Computes x + output(softmax(q k' / sqrt(d)) v) for x [T, D]."""
        mixed, cache = self.mix(x, cache, batch, rotation)
        return add_projection(x, mixed, self.output, batch.rows), cache

    def mix(self, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation) -> tuple[jax.Array, KVCache]:
        """Computes the heads' results [T, heads * d], before the output projection."""
        q, k, v = project(x, self.norm, self.qkv, batch.rows)
        return attend(q, k, v, self.head_norms, rotation, cache, batch, self.gated, self.mask)

    def store(self, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation) -> KVCache:
        """Stores the keys and values of x [T, D], and computes nothing else."""
        k, v = project(x, self.norm, self.qkv[1:], batch.rows)
        return store_kv(k, v, self.head_norms[1], rotation, cache, batch)


@dataclass(frozen=True)
class AttentionSpec(MixerSpec):
    """Describes attention. Its projections have biases where the file has them."""

    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    qk_norm: bool = False  # each query head and key head is normalised before RoPE
    gated: bool = False  # each query is followed by gates, whose sigmoids scale its head's output
    mask: AttentionMask = CAUSAL
    norm: str | None = "attn_norm"  # the name of the input's norm

    @classmethod
    def of(cls, config: Config, rope: RopeSpec, **choices: Any) -> "AttentionSpec":
        """Describes attention with the heads that the header gives."""
        return cls(config.heads, config.kv_heads, config.head_size, rope, **choices)

    def tensors(self, scope: TensorScope) -> Attention:
        width = scope.config.width
        outputs = ShardAxis("attention heads", self.heads, self.head_size)
        queries = ShardAxis("attention heads", self.heads, 2 * self.head_size) if self.gated else outputs
        keys = by_outputs(self._kv_axis)
        norm = scope.norm(self.norm, width)
        head_norms = NO_NORM, NO_NORM
        if self.qk_norm:
            head_norms = scope.norm("attn_q_norm", self.head_size), scope.norm("attn_k_norm", self.head_size)
        return Attention(
            norm=norm,
            qkv=scope.linears({"attn_q": by_outputs(queries), "attn_k": keys, "attn_v": keys}, width, fused="attn_qkv"),
            head_norms=head_norms,
            output=scope.linear("attn_output", width, outputs.length, by_inputs(outputs)),
            gated=self.gated,
            mask=self.mask,
        )

    def cache_shapes(self, size: CacheSize, index: tuple[int, int] | None = None) -> KVCache:
        """Gives one device's KV cache. Sparse attention adds an `index`, as `kv_cache_shapes` takes it."""
        kv_heads = self._kv_axis.local_units(size.devices)
        return _kv_cache_shapes(size.pages, kv_heads, self.head_size, size.kv_types, index)

    def ops(self, kv_types: KVTypes, devices: int, chosen_tokens: int = 0) -> list[OpSpec]:
        group = self.heads // devices // self._kv_axis.local_units(devices)
        return [op_spec.attention(self.head_size, group, kv_types, chosen_tokens)]

    def rope_spec(self) -> RopeSpec:
        return self.rope

    @property
    def _kv_axis(self) -> KVHeadAxis:
        return KVHeadAxis("KV heads", self.kv_heads, self.head_size, query_heads=self.heads)
