"""Decodes the formats whose values are plain floats, or small integers times a scale plus an offset."""

import jax.numpy as jnp
from jax import Array

from jinfer.weights.decode.bits import fields, flat, half, offset_groups, read, scale_groups, split


def f32(blocks: Array) -> Array:
    return read(blocks, jnp.float32)


def f16(blocks: Array) -> Array:
    return half(blocks)


def bf16(blocks: Array) -> Array:
    return read(blocks, jnp.bfloat16)


def q1_0(blocks: Array) -> Array:
    scale, quants = split(blocks, 2, 16)
    return half(scale) * (2 * fields(quants, 1) - 1)


def q2_0(blocks: Array) -> Array:
    scale, quants = split(blocks, 2, 16)
    return half(scale) * (fields(quants, 2) - 1)


def q4_0(blocks: Array) -> Array:
    scale, quants = split(blocks, 2, 16)
    return half(scale) * (fields(quants, 4, run=16) - 8)


def q4_1(blocks: Array) -> Array:
    scale, offset, quants = split(blocks, 2, 2, 16)
    return half(scale) * fields(quants, 4, run=16) + half(offset)


def q5_0(blocks: Array) -> Array:
    scale, high, low = split(blocks, 2, 4, 16)
    return half(scale) * (fields(low, 4, run=16) + 16 * fields(high, 1) - 16)


def q5_1(blocks: Array) -> Array:
    scale, offset, high, low = split(blocks, 2, 2, 4, 16)
    return half(scale) * (fields(low, 4, run=16) + 16 * fields(high, 1)) + half(offset)


def q8_0(blocks: Array) -> Array:
    scale, quants = split(blocks, 2, 32)
    return half(scale) * read(quants, jnp.int8)


def q2_k(blocks: Array) -> Array:
    groups, quants, scale, minimum = split(blocks, 16, 64, 2, 2)
    scaled = scale_groups(half(scale) * (groups & 15), fields(quants, 2, run=32))
    return offset_groups(-half(minimum) * (groups >> 4), scaled)


def q3_k(blocks: Array) -> Array:
    high, low, groups_low, groups_high, scale = split(blocks, 32, 64, 8, 4, 2)
    groups = fields(groups_low, 4, run=8) + 16 * fields(groups_high, 2, run=4) - 32
    return scale_groups(half(scale) * groups, fields(low, 2, run=32) + 4 * fields(high, 1, run=32) - 4)


def q4_k(blocks: Array) -> Array:
    head, quants = split(blocks, 16, 128)
    return _with_six_bit_groups(head, fields(quants, 4, run=32))


def q5_k(blocks: Array) -> Array:
    head, high, low = split(blocks, 16, 32, 128)
    return _with_six_bit_groups(head, fields(low, 4, run=32) + 16 * fields(high, 1, run=32))


def _with_six_bit_groups(head: Array, quants: Array) -> Array:
    """Applies the eight 6-bit scales and minimums that Q4_K and Q5_K share."""
    scale, minimum, scales, minimums, nibbles = split(head, 2, 2, 4, 4, 4)

    def eight(early: Array, late: Array) -> Array:
        # Groups 0 to 3 have a byte each, whose two spare bits top up the nibbles of groups 4 to 7.
        return jnp.concatenate([early & 63, late + 16 * (early >> 6)], axis=1)

    scaled = scale_groups(half(scale) * eight(scales, nibbles & 15), quants)
    return offset_groups(-half(minimum) * eight(minimums, nibbles >> 4), scaled)


def q6_k(blocks: Array) -> Array:
    low, high, groups, scale = split(blocks, 128, 64, 16, 2)
    quants = fields(low, 4, run=64) + 16 * fields(high, 2, run=32) - 32
    return scale_groups(half(scale) * read(groups, jnp.int8), quants)


def tq1_0(blocks: Array) -> Array:
    first, second, last, scale = split(blocks, 32, 16, 4, 2)
    return half(scale) * (jnp.concatenate([_trits(first, 5), _trits(second, 5), _trits(last, 4)], axis=1) - 1)


def _trits(run: Array, count: int) -> Array:
    """Unpacks the leading base-3 digits of the fractions byte / 256: all the first digits, then all the second."""
    powers = jnp.array([3 ** (digit + 1) for digit in range(count)], jnp.int32)
    return flat((run[:, None] * powers[:, None] >> 8) % 3)


def tq2_0(blocks: Array) -> Array:
    quants, scale = split(blocks, 64, 2)
    return half(scale) * (fields(quants, 2, run=32) - 1)
