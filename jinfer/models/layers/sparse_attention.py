"""Sparse attention: an indexer scores groups of neighbouring tokens, and gated attention reads only the best."""

from dataclasses import dataclass

import jax
from flax import struct

from jinfer.models.layers.attention import Attention, AttentionSpec
from jinfer.models.layers.base import CacheSize, KVTypes, MixerSpec
from jinfer.models.layers.rope import RopeSpec
from jinfer.models.tensors import TensorScope
from jinfer.ops import op_spec
from jinfer.ops.attention import attend
from jinfer.ops.batch import Batch
from jinfer.ops.indexer import choose_groups, store_index_keys
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.ops.op_spec import OpSpec
from jinfer.ops.rope import Rotation


class SparseAttention(struct.PyTreeNode):
    """Gated attention with an indexer. It does not normalise its input, and its KV cache knows the size of a group."""

    attention: Attention
    index_qk: list[Linear]
    index_norms: tuple[RMSNorm, RMSNorm]  # of the indexer's queries and keys
    budget: int = struct.field(pytree_node=False)  # tokens

    @property
    def output(self) -> Linear:
        return self.attention.output

    def mix(self, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation) -> tuple[jax.Array, KVCache]:
        """Computes the heads' results [T, heads * d] for x [T, D], before the output projection."""
        assert cache.index
        q, k = project(x, NO_NORM, self.index_qk, batch.rows)
        chosen, index = choose_groups(q, k, self.index_norms, rotation, cache.index, batch, self.budget)
        cache = cache.replace(index=index)
        q, k, v = project(x, NO_NORM, self.attention.qkv, batch.rows)
        return attend(q, k, v, self.attention.head_norms, rotation, cache, batch, gated=True, chosen=chosen)

    def store(self, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation) -> KVCache:
        """Stores what later tokens need of x [T, D], and computes nothing else."""
        assert cache.index
        (k,) = project(x, NO_NORM, self.index_qk[1:], batch.rows)
        index = store_index_keys(k, self.index_norms[1], rotation, cache.index, batch)
        return self.attention.store(x, cache.replace(index=index), batch, rotation)


@dataclass(frozen=True)
class SparseAttentionSpec(MixerSpec):
    """Describes sparse attention. Every tensor-parallel device holds the whole indexer."""

    attention: AttentionSpec
    index_heads: int
    index_head_size: int
    group_size: int  # the tokens that the indexer scores together
    budget: int  # the tokens that a query reads, beside those of its unfinished group

    def tensors(self, scope: TensorScope) -> SparseAttention:
        width = scope.config.width
        size = self.index_head_size
        rotated = self.attention.rope.dimensions
        if rotated > size:
            raise scope.header.error(f"RoPE cannot turn {rotated} of the indexer's {size} dimensions")
        indexer = scope.within("indexer.")
        return SparseAttention(
            attention=self.attention.tensors(scope),
            index_qk=[indexer.linear("q_proj", self.index_heads * size, width), indexer.linear("k_proj", size, width)],
            index_norms=(indexer.norm("q_norm", size), indexer.norm("k_norm", size)),
            budget=self.budget,
        )

    def cache_shapes(self, size: CacheSize) -> KVCache:
        return self.attention.cache_shapes(size, index=(self.index_head_size, self.group_size))

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        indexer = op_spec.indexer(self.index_head_size, self.group_size, kv_types[0])
        return [*self.attention.ops(kv_types, devices, chosen_tokens=self.group_size), indexer]

    def rope_spec(self) -> RopeSpec:
        return self.attention.rope
