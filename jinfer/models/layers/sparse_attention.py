"""Sparse attention: an indexer scores groups of neighbouring tokens, and gated attention reads only the best."""

import jax
from flax import struct

from jinfer.models.config import read_size
from jinfer.models.layers.dense import Attention, load_attention
from jinfer.models.loader import WeightLoader
from jinfer.ops.attention import attend
from jinfer.ops.batch import Batch
from jinfer.ops.indexer import choose_groups, store_index_keys
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.ops.rope import Rotation


class SparseAttention(struct.PyTreeNode):
    """Its input needs no norm. Its pool has an index, which knows the size of a group."""

    attention: Attention
    index_qk: list[Linear]
    index_norms: tuple[RMSNorm, RMSNorm]  # of the indexer's queries and keys
    budget: int = struct.field(pytree_node=False)  # tokens

    @property
    def output(self) -> Linear:
        return self.attention.output

    def mix(self, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation) -> tuple[jax.Array, KVCache]:
        """x [T, D] -> [T, heads * d], for the `output`."""
        assert pool.index
        q, k = project(x, NO_NORM, self.index_qk, batch.rows)
        chosen, index = choose_groups(q, k, self.index_norms, rotation, pool.index, batch, self.budget)
        (q, k, v), norms = project(x, NO_NORM, self.attention.qkv, batch.rows), self.attention.head_norms
        return attend(q, k, v, norms, rotation, pool.replace(index=index), batch, gated=True, chosen=chosen)

    def remember(self, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation) -> KVCache:
        """Only stores what later tokens need of x [T, D]."""
        assert pool.index
        (k,) = project(x, NO_NORM, self.index_qk[1:], batch.rows)
        index = store_index_keys(k, self.index_norms[1], rotation, pool.index, batch)
        return self.attention.remember(x, pool.replace(index=index), batch, rotation)


def load_sparse_attention(source: WeightLoader, prefix: str) -> SparseAttention:
    c, sizes, name = source.config, source.config.indexer, f"{prefix}.indexer"
    assert sizes
    if (rotated := read_size(source.header, "rope.dimension_count", 0, least=0) or c.head_size) > sizes.head_size:
        raise source.header.error(f"RoPE cannot turn {rotated} of the indexer's {sizes.head_size} dimensions")
    outputs = {"q_proj": sizes.heads * sizes.head_size, "k_proj": sizes.head_size}
    return SparseAttention(
        attention=load_attention(source, prefix, head_norms=True, gated=True, norm=None),
        index_qk=[source.dense(f"{name}.{part}", size, c.width) for part, size in outputs.items()],
        index_norms=(source.norm(f"{name}.q_norm", sizes.head_size), source.norm(f"{name}.k_norm", sizes.head_size)),
        budget=sizes.budget,
    )
