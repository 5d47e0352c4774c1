"""Attention among an image's patches, on the tensor cores. Each row is told that it is the last, so it sees all."""

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.attention import as_pages
from jinfer.ops.batch import BatchRows
from jinfer.ops.kv_cache import kv_cache_shapes, pages_for
from jinfer.ops.patches import padded_size
from pallas_kernels.attention import PageTables, Split, attend_mma, store_kv


def attend_padded(
    q: jax.Array, k: jax.Array, v: jax.Array, heads: int, angles: jax.Array | None, rows: BatchRows
) -> jax.Array:
    """Computes `vision_attention`, with the heads padded with zeros to a size that the kernel has."""
    target = rows.backend.target
    length = len(q)
    size = q.shape[1] // heads
    padded = padded_size(size)

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x.reshape(length, heads, size), [(0, 0), (0, 0), (0, padded - size)]).reshape(length, -1)

    qkv = [pad(q * (padded / size) ** 0.5), pad(k), pad(v)]  # the kernel divides by the root of its own size
    if angles is None:
        angles = jnp.broadcast_to(jnp.array([[1.0], [0.0]]), (length, 2, 1))
    page_count = pages_for(length)
    cache = rows.backend.reserve(kv_cache_shapes(page_count, heads, padded, ("f16", "f16")))
    table = PageTables(jnp.arange(page_count)[None])
    index = jnp.arange(length)
    locations = jnp.stack([jnp.zeros_like(index), jnp.where(index < rows.count, index, -1)], axis=1)
    queries, pages = store_kv(
        qkv, [None, None], angles, locations, table, as_pages(cache), heads, (0, 0), False, target
    )
    lasts = locations.at[:, 1].set(jnp.where(index < rows.count, rows.count - 1, -1))
    ends = jnp.reshape(rows.count, 1)
    out = attend_mma(queries, None, lasts, jnp.zeros_like(ends), ends, table, pages, Split.whole(page_count), target)
    return out.reshape(length, heads, padded)[..., :size].reshape(length, -1)
