"""Chooses the attention kernel for each row, as `products` does the matmul."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.gpu.catalogue import Kernel
from jinfer.ops.matrix import Norm
from jinfer.ops.pool import Paged, Pool
from jinfer.ops.rope import Rotation
from pallas_kernels.attention import Pages, attend_few, attend_tensor, store_rows


def attend_paged(
    qkv: list[jax.Array],
    norms: tuple[Norm, Norm],
    rotation: Rotation,
    pool: Pool,
    batch: Batch,
    gated: bool,
    kernel: Kernel,
) -> tuple[jax.Array, Pool]:
    rows, size, places, tables = batch.rows, pool.head_size, batch.places(), batch.pages
    target, gates, heads = rows.backend.target, qkv[0] if gated else None, qkv[0].shape[1] // size // (1 + gated)
    assert target
    pools = [Pages(side.data, side.scales, side.type, size) for side in (pool.keys, pool.values)]
    weights, epsilons = [norm.weight for norm in norms], tuple(norm.epsilon for norm in norms)
    queries, pools = store_rows(
        qkv, weights, rotation.table, places, tables, pools, heads, epsilons, rotation.interleaved, target
    )

    count, most = rows.decoders(len(places))
    decodes = jnp.arange(len(places))[:, None] < count
    if rows.decoding is None:
        out = None
    elif rows.backend.runs(kernel.for_prefill):
        firsts, ends = jnp.maximum(batch.spans[:, 0], count), batch.spans[:, 0] + batch.spans[:, 1]
        out = attend_tensor(queries, gates, places, firsts, ends, tables, pools, target)
    else:  # there are rows enough to fill the card, so no context is split
        out = attend_few(queries, gates, jnp.where(decodes, -1, places), tables, pools, None, 1, target)
    out = attend_few(
        queries, gates, jnp.where(decodes, places, -1)[:most], tables, pools, out, target.attention_warps, target
    )
    keys, values = (Paged(side.data, side.scales, side.type) for side in pools)
    return out, Pool(keys, values, size)
