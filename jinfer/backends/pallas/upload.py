"""Streams a matrix to the device, where it is tiled. No more than a band of it is ever in two forms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.tiling import TILE, tile, tiled_shape

_BAND = 1 << 24  # weights


def upload(blocks: np.ndarray, format: str, columns: int, device: Any = None) -> jax.Array:
    """Turns blocks, uint8 [rows, bytes of a row], into tiles on the device, uint8 [tiles, bytes]."""
    shape = tiled_shape(format, len(blocks), columns)
    tiles = shape[0]
    height = min(tiles, max(1, _BAND // (columns * TILE)))
    data = _zeros(jax.device_put(np.uint8(0), device), shape)
    for first in range(0, tiles, height):
        start = min(first, tiles - height)  # bands overlap at the end, so that one program serves them all
        band = jax.device_put(blocks[start * TILE : (start + height) * TILE], device)
        tiled = _tile(band, format, columns)  # the device tiles this band while the last is put in its place
        data = _put(data.block_until_ready(), tiled, np.int32(start))
    return data


_zeros = jax.jit(jnp.broadcast_to, static_argnums=1)  # `jnp.zeros` would fill them on the default device first
_tile = jax.jit(tile, static_argnums=(1, 2))


@functools.partial(jax.jit, donate_argnums=0)
def _put(data: jax.Array, band: jax.Array, start: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(data, band, start, axis=0)
