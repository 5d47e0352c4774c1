"""Paged attention on the Pallas kernels: the store, and the choice of a kernel."""

from typing import Any

import jax

from jinfer.ops.attention import CAUSAL, AttentionMask
from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import KVCache, KVPages, pages_for
from jinfer.ops.matrix import QKNorms
from jinfer.ops.rope import Rotation
from jinfer.ops.sparse_attention import groups_to_read
from pallas_kernels.attention import Pages, PageTables, Split, attend_f32, attend_mma, store_kv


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
        batch.locations(),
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
    """Attends with the queries from `store`. Prefill and decoding take one kernel, so that a row has the same bits."""
    target = batch.backend.target
    pages = as_pages(cache)
    firsts, lasts = mask.bounds(batch)
    tables = PageTables(batch.pages)
    most_pages = batch.pages.shape[1]
    if mask.window:
        later_rows = 0 if mask.causal else len(queries)
        most_pages = min(most_pages, pages_for(mask.window + later_rows) + 1)
    if cache.index and chosen is not None:
        groups, counts = groups_to_read(chosen, lasts, cache.index.group)
        tables = PageTables(batch.pages, groups, cache.index.group)
        lasts = counts - 1
        most_pages = min(most_pages, pages_for(groups.shape[1] * cache.index.group))
    locations = batch.locations().at[:, 1].set(lasts)
    tensor_cores = tensor_cores and mask == CAUSAL
    stripe = target.attention_stripe if tensor_cores else 1
    is_prefill = batch.rows.decoding is not None
    split = Split.of(queries.shape[1], cache.kv_heads, stripe, most_pages, is_prefill, target)
    if tensor_cores:
        starts = batch.first_rows
        return attend_mma(queries, gates, locations, starts, starts + batch.row_counts, tables, pages, split, target)
    return attend_f32(queries, gates, locations, firsts if mask.window else None, tables, pages, split, target)


def as_pages(cache: KVCache) -> list[Pages]:
    """Returns the keys and the values as the kernels take them."""
    return [
        Pages(cache.keys.data, cache.keys.scales, cache.keys.type, cache.head_size, cache.index is None),
        Pages(cache.values.data, cache.values.scales, cache.values.type, cache.head_size, False),
    ]
