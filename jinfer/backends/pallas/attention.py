"""Chooses the attention kernel for each row, as `products` does the matmul."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.catalogue import Kernel
from jinfer.ops.attention import CAUSAL, AttentionMask
from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import KVCache, KVPages, pages_for
from jinfer.ops.matrix import NO_NORM, RMSNorm
from jinfer.ops.rope import Rotation
from jinfer.ops.sparse_attention import lists_of
from pallas_kernels.attention import Pages, PageTables, attend_decode, attend_prefill, attend_split_kv, store_kv


def attend_paged(
    qkv: list[jax.Array],
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    pool: KVCache,
    batch: Batch,
    heads: int,
    gated: bool,
    mask: AttentionMask,
    chosen: jax.Array | None,
    kernel: Kernel,
) -> tuple[jax.Array, KVCache]:
    rows, tables, target, gates = (
        batch.rows,
        PageTables(batch.pages),
        batch.rows.backend.target,
        qkv[0] if gated else None,
    )
    assert target
    queries, pools = _store_rows([*qkv], norms, rotation, pool, batch, heads)
    (firsts, lasts), (count, most) = mask.bounds(batch), rows.decoders(len(queries))
    reach = mask.window
    if pool.index and chosen is not None:
        lists, counts = lists_of(chosen, lasts, pool.index.group)
        tables, lasts, reach = (
            PageTables(batch.pages, lists, pool.index.group),
            counts - 1,
            chosen.shape[1] * pool.index.group,
        )
    places, decodes = batch.places().at[:, 1].set(lasts), jnp.arange(len(queries))[:, None] < count

    def few(places: jax.Array, into: jax.Array | None, warps: int) -> jax.Array:
        return attend_decode(
            queries, gates, places, firsts if mask.window else None, tables, pools, into, warps, target
        )

    has_tensor_cores = mask == CAUSAL and rows.backend.runs(kernel.for_prefill)
    starts = batch.spans[:, 0]
    ends = starts + batch.spans[:, 1]
    if rows.decoding is None:
        out = None
    elif has_tensor_cores:
        out = attend_prefill(queries, gates, places, jnp.maximum(starts, count), ends, tables, pools, target)
    else:  # there are rows enough to fill the GPU, so no context is split
        out = few(jnp.where(decodes, -1, places), None, 1)
    sheets = pools[0].heads * (pages_for(reach) + 1) if reach else target.attention_warps
    warps = min(sheets, target.attention_warps)
    decoding = jnp.where(decodes, places, -1)[:most]
    # An F32 KV cache is asked for its precision, which the tensor cores would round away.
    if has_tensor_cores and "f32" not in (side.type for side in pools):
        ends = jnp.minimum(ends, count)
        out = attend_split_kv(queries, gates, decoding, starts, ends, tables, pools, out, warps, target)
    else:
        out = few(decoding, out, warps)
    return out, _updated(pool, pools)


def store_paged(
    k: jax.Array, v: jax.Array, key_norm: RMSNorm, rotation: Rotation, pool: KVCache, batch: Batch
) -> KVCache:
    return _updated(pool, _store_rows([None, k, v], (NO_NORM, key_norm), rotation, pool, batch, 0)[1])


def _store_rows(
    qkv: list[jax.Array | None],
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    pool: KVCache,
    batch: Batch,
    heads: int,
) -> list[Any]:
    sides = (pool.keys, pool.index is None), (pool.values, False)
    pools = [Pages(side.data, side.scales, side.type, pool.head_size, transposed) for side, transposed in sides]
    weights, epsilons = [norm.weight for norm in norms], tuple(norm.epsilon for norm in norms)
    places, tables, target = batch.places(), PageTables(batch.pages), batch.rows.backend.target
    return store_kv(qkv, weights, rotation.table, places, tables, pools, heads, epsilons, rotation.interleaved, target)


def _updated(pool: KVCache, pools: list[Pages]) -> KVCache:
    keys, values = (KVPages(side.data, side.scales, side.type) for side in pools)
    return pool.replace(keys=keys, values=values)
