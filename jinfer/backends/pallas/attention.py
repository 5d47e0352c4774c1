"""Paged attention on the Pallas kernels: the store, and the choice of a kernel for each row."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.attention import CAUSAL, AttentionMask
from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import KVCache, KVPages, pages_for
from jinfer.ops.matrix import QKNorms
from jinfer.ops.rope import Rotation
from jinfer.ops.sparse_attention import groups_to_read
from pallas_kernels.attention import Pages, PageTables, attend_decode, attend_prefill, attend_split_kv, store_kv


def store(
    qkv: list[jax.Array | None], norms: QKNorms, rotation: Rotation, cache: KVCache, batch: Batch, heads: int
) -> tuple[Any, KVCache]:
    """Stores the keys and values, and returns the queries after their norm and RoPE."""
    weights = [norm.weight for norm in norms]
    epsilons = tuple(norm.epsilon for norm in norms)
    tables = PageTables(batch.pages)
    target = batch.backend.target
    queries, pages = store_kv(
        qkv,
        weights,
        rotation.table,
        batch.places(),
        tables,
        as_pages(cache),
        heads,
        epsilons,
        rotation.interleaved,
        target,
    )
    keys, values = (KVPages(each.data, each.scales, each.type) for each in pages)
    return queries, cache.replace(keys=keys, values=values)


def attend(
    queries: jax.Array,
    gates: jax.Array | None,
    cache: KVCache,
    batch: Batch,
    mask: AttentionMask,
    chosen: jax.Array | None,
    tensor_cores: bool,
) -> jax.Array:
    """Attends with the queries from `store`: first for the rows of a prefill, and then for those that decode."""
    target = batch.backend.target
    pages = as_pages(cache)
    firsts, lasts = mask.bounds(batch)
    tables = PageTables(batch.pages)
    reach = mask.window  # the most tokens that a row reads, or 0 for no limit
    if cache.index and chosen is not None:
        groups, counts = groups_to_read(chosen, lasts, cache.index.group)
        tables = PageTables(batch.pages, groups, cache.index.group)
        lasts = counts - 1
        reach = chosen.shape[1] * cache.index.group
    places = batch.places().at[:, 1].set(lasts)
    count, most = batch.rows.decoding_rows(len(queries))
    decodes = jnp.arange(len(queries))[:, None] < count
    tensor_cores = tensor_cores and mask == CAUSAL
    starts = batch.first_rows
    ends = starts + batch.row_counts

    def attend_by_row(places: jax.Array, into: jax.Array | None, warps: int) -> jax.Array:
        return attend_decode(
            queries, gates, places, firsts if mask.window else None, tables, pages, into, warps, target
        )

    if batch.rows.decoding is None:
        out = None
    elif tensor_cores:
        out = attend_prefill(queries, gates, places, jnp.maximum(starts, count), ends, tables, pages, target)
    else:  # there are rows enough to fill the GPU, so no context is split
        out = attend_by_row(jnp.where(decodes, -1, places), None, warps=1)

    warps = target.attention_warps
    if reach:
        warps = min(warps, cache.kv_heads * (pages_for(reach) + 1))
    decoding = jnp.where(decodes, places, -1)[:most]
    # An F32 KV cache is asked for its precision, which the tensor cores would round away.
    if tensor_cores and "f32" not in (cache.keys.type, cache.values.type):
        return attend_split_kv(
            queries, gates, decoding, starts, jnp.minimum(ends, count), tables, pages, out, warps, target
        )
    return attend_by_row(decoding, out, warps)


def as_pages(cache: KVCache) -> list[Pages]:
    """Returns the keys and the values as the kernels take them."""
    return [
        Pages(cache.keys.data, cache.keys.scales, cache.keys.type, cache.head_size, cache.index is None),
        Pages(cache.values.data, cache.values.scales, cache.values.type, cache.head_size, False),
    ]
