"""Reads the bit fields of blocks. Every array here is [blocks, something]."""

from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax


def split(blocks: Array, *sizes: int) -> list[Array]:
    """Splits each block into consecutive parts of so many bytes."""
    assert sum(sizes) == blocks.shape[1]
    return jnp.split(blocks, list(accumulate(sizes[:-1])), axis=1)


def grouped(x: Array, size: int) -> Array:
    """Reshapes [blocks, n] to [blocks, n / size, size]."""
    return x.reshape(len(x), x.shape[1] // size, size)


def flat(x: Array) -> Array:
    """Undoes `grouped`."""
    return lax.collapse(x, 1)


def read(data: Array, dtype: type) -> Array:
    """Reads bytes as little-endian numbers, widened to float32 or int32."""
    size = jnp.dtype(dtype).itemsize
    numbers = lax.bitcast_convert_type(grouped(data, size) if size > 1 else data, dtype)
    return numbers.astype(jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)


def half(data: Array) -> Array:
    """Reads bytes as float16, widened to float32."""
    return read(data, jnp.float16)


def fields(words: Array, bits: int, *, run: int = 1, count: int | None = None) -> Array:
    """Unpacks the lowest `count` fields of each word, by default as many as fill a byte, as int32.

    A run of words gives the lowest field of each of them, then the next field of each, and so on: the order in
    which a vector register unpacks them.
    """
    shifts = bits * jnp.arange(count or 8 // bits, dtype=jnp.int32)
    runs = grouped(words.astype(jnp.int32), run)
    shifted = runs[:, :, None] >> shifts[:, None]
    return flat(shifted & ((1 << bits) - 1))


def scale_groups(scales: Array, values: Array) -> Array:
    """Multiplies equal groups of consecutive values by one scale each."""
    return flat(scales[:, :, None] * grouped(values, values.shape[1] // scales.shape[1]))


def offset_groups(offsets: Array, values: Array) -> Array:
    """Adds one offset to each equal group of consecutive values."""
    return flat(offsets[:, :, None] + grouped(values, values.shape[1] // offsets.shape[1]))
