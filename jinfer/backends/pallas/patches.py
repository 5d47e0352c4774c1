"""Attention among an image's patches, by the tensor-core kernel of a prefill: each row is told that it is the last."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import BatchRows
from jinfer.ops.kv_cache import kv_cache_shapes, pages_for
from pallas_kernels.attention import Pages, PageTables, attend_prefill, store_kv


def attend_padded(qkv: list[jax.Array], padded: int, angles: jax.Array | None, rows: BatchRows) -> jax.Array:
    """q, k and v [N, heads, d] -> [N, heads * d]. Zeros bring the heads to the size `padded`, which a kernel has."""
    (length, heads, size), target, index = qkv[0].shape, rows.backend.target, jnp.arange(len(qkv[0]))
    qkv = [qkv[0] * (padded / size) ** 0.5, *qkv[1:]]  # the kernel divides by the root of its own size
    qkv = [jnp.pad(x, [(0, 0), (0, 0), (0, padded - size)]).reshape(length, -1) for x in qkv]
    if angles is None:
        angles = jnp.broadcast_to(jnp.array([[1.0], [0.0]]), (length, 2, 1))
    pages = pages_for(length)
    pool, table = kv_cache_shapes(pages, heads, padded, ("f16", "f16")), PageTables(jnp.arange(pages)[None])
    sides = (pool.keys, True), (pool.values, False)
    pools = [Pages(jnp.zeros(x.data.shape, x.data.dtype), None, x.type, padded, transposed) for x, transposed in sides]
    places = jnp.stack([0 * index, jnp.where(index < rows.count, index, -1)], axis=1)
    queries, pools = store_kv(qkv, [None, None], angles, places, table, pools, heads, (0, 0), False, target)
    lasts, ends = places.at[:, 1].set(rows.count - 1), jnp.reshape(rows.count, 1)
    out = attend_prefill(queries, None, lasts, 0 * ends, ends, table, pools, target)
    return out.reshape(length, heads, padded)[..., :size].reshape(length, -1)
