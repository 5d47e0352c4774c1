"""Streams a matrix to the device, where it is tiled. No more than a band of it is ever in two forms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.tiling import TILE, tile, tiled_shape

_BAND = 1 << 24  # weights


def upload(blocks: np.ndarray, format: str, columns: int, device: Any = None) -> jax.Array:
    """uint8 [rows, bytes of a row] -> uint8 [tiles, bytes]"""
    tiles, height = tiled_shape(format, len(blocks), columns), max(1, _BAND // (columns * TILE))
    data, height = _zeros(jax.device_put(np.uint8(0), device), tiles), min(height, tiles[0])
    # Bands overlap at the end, so that one program serves them all.
    for start in (min(start, tiles[0] - height) for start in range(0, tiles[0], height)):
        band = jax.device_put(blocks[start * TILE : (start + height) * TILE], device)
        tiled = _tile(band, format, columns)  # the device tiles this band while the last is put in its place
        data = _put(data.block_until_ready(), tiled, np.int32(start))
    return data


_zeros = jax.jit(jnp.broadcast_to, static_argnums=1)  # `jnp.zeros` would fill them on the default device first
_tile = jax.jit(tile, static_argnums=(1, 2))


@functools.partial(jax.jit, donate_argnums=0)
def _put(data: jax.Array, band: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(data, band, start, axis=0)
