"""Decodes the formats whose codes pick a value, or a short vector, from one of the `gguf` package's tables."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gguf import quants as tables
from jax import Array, lax

from jinfer.weights.decode.bits import fields, flat, grouped, half, offset_groups, read, scale_groups, split

_IQ1_SHIFT = 0.125


def mxfp4(blocks: Array) -> Array:
    exponent, codes = split(blocks, 1, 16)
    # The lowest scales are float32 denormals, which XLA flushes: apply the power of two in halves.
    lower = exponent >> 1
    values = _lookup(tables.MXFP4.kvalues, fields(codes, 4, run=16))
    powers = 2.0 ** np.arange(-64, 65)
    return values * _lookup(powers, lower) * _lookup(powers, exponent - lower)


def nvfp4(blocks: Array) -> Array:
    scales, codes = split(blocks, 4, 32)
    every_scale = tables.NVFP4.ue4m3_to_fp32(np.arange(256, dtype=np.uint8))
    return scale_groups(_lookup(every_scale, scales), _lookup(tables.NVFP4.kvalues, fields(codes, 4, run=8)))


def iq4_nl(blocks: Array) -> Array:
    scale, codes = split(blocks, 2, 16)
    return half(scale) * _lookup(tables.IQ4_NL.kvalues, fields(codes, 4, run=16))


def iq4_xs(blocks: Array) -> Array:
    scale, groups_high, groups_low, codes = split(blocks, 2, 2, 4, 128)
    groups = fields(groups_low, 4) + 16 * fields(groups_high, 2) - 32
    return scale_groups(half(scale) * groups, _lookup(tables.IQ4_NL.kvalues, fields(codes, 4, run=16)))


def iq3_s(blocks: Array) -> Array:
    scale, low, high, signs, groups = split(blocks, 2, 64, 8, 32, 4)
    values = _signed(signs, _grid(tables.IQ3_S, low + 256 * fields(high, 1)))
    return scale_groups(half(scale) * _odd(fields(groups, 4)), values)


def iq3_xxs(blocks: Array) -> Array:
    scale, codes, words = split(blocks, 2, 64, 32)
    return _with_sign_words(half(scale) / 4, words, _grid(tables.IQ3_XXS, codes))


def iq2_s(blocks: Array) -> Array:
    scale, low, signs, high, groups = split(blocks, 2, 32, 32, 8, 8)
    values = _signed(signs, _grid(tables.IQ2_S, low + 256 * fields(high, 2)))
    return scale_groups(half(scale) / 8 * _odd(fields(groups, 4)), values)


def iq2_xs(blocks: Array) -> Array:
    scale, codes, groups = split(blocks, 2, 64, 8)
    codes = read(codes, jnp.uint16)
    values = _signed(_with_parity(codes >> 9), _grid(tables.IQ2_XS, codes & 511))
    return scale_groups(half(scale) / 8 * _odd(fields(groups, 4)), values)


def iq2_xxs(blocks: Array) -> Array:
    scale, groups = split(blocks, 2, 64)
    codes, words = map(flat, jnp.split(grouped(groups, 8), 2, axis=2))
    return _with_sign_words(half(scale) / 8, words, _grid(tables.IQ2_XXS, codes))


def iq1_s(blocks: Array) -> Array:
    scale, low, words = split(blocks, 2, 32, 16)
    words = read(words, jnp.uint16)
    values = _shifted(words >> 15, _grid(tables.IQ1_S, low + 256 * fields(words, 3, count=4)))
    return scale_groups(half(scale) * _odd((words >> 12) & 7), values)


def iq1_m(blocks: Array) -> Array:
    low, high, words = split(blocks, 32, 16, 8)
    high = fields(high, 4)
    words = read(words, jnp.uint16)
    # The block's scale has no bytes of its own: it is the top nibbles of the four words.
    nibbles = (words >> 12).astype(jnp.uint8)
    scale = half(nibbles[:, 0::2] + 16 * nibbles[:, 1::2])
    values = _shifted(high >> 3, _grid(tables.IQ1_M, low + 256 * (high & 7)))
    return scale_groups(scale * _odd(fields(words, 3, count=4)), values)


def _lookup(table: Any, codes: Array) -> Array:
    return jnp.take(np.asarray(table, np.float32), codes.astype(jnp.int32), axis=0, mode="clip")


def _grid(source: Any, codes: Array) -> Array:
    source.init_grid()
    return flat(_lookup(source.grid.reshape(source.grid_shape), codes))


def _odd(groups: Array) -> Array:
    return 2 * groups + 1


def _signed(signs: Array, values: Array) -> Array:
    """Negates each value whose bit is set in `signs`, eight to a word."""
    return jnp.where(fields(signs, 1), -values, values)


def _with_parity(signs: Array) -> Array:
    """Completes seven sign bits with the eighth, which makes the count of negative values even."""
    return signs + 128 * (lax.population_count(signs) & 1)


def _with_sign_words(scale: Array, words: Array, values: Array) -> Array:
    """Applies one 32-bit word to each 32 values: four times seven signs, then the group's scale."""
    words = read(words, jnp.int32)
    return scale_groups(scale * _odd((words >> 28) & 15), _signed(_with_parity(fields(words, 7, count=4)), values))


def _shifted(down: Array, values: Array) -> Array:
    """Adds the IQ1 formats' small shift to each group of values, or subtracts it where `down` is set."""
    return offset_groups(_lookup([_IQ1_SHIFT, -_IQ1_SHIFT], down), values)
