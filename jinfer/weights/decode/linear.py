"""The formats whose values are plain floats, or small integers times a scale plus an offset."""

import jax.numpy as jnp
from jax import Array

from jinfer.weights.decode.bits import fields, flat, half, parts, plus, read, times


def f32(blocks: Array) -> Array:
    return read(blocks, jnp.float32)


def f16(blocks: Array) -> Array:
    return half(blocks)


def bf16(blocks: Array) -> Array:
    return read(blocks, jnp.bfloat16)


def q1_0(blocks: Array) -> Array:
    scale, quants = parts(blocks, 2, 16)
    return half(scale) * (2 * fields(quants, 1) - 1)


def q2_0(blocks: Array) -> Array:
    scale, quants = parts(blocks, 2, 16)
    return half(scale) * (fields(quants, 2) - 1)


def q4_0(blocks: Array) -> Array:
    scale, quants = parts(blocks, 2, 16)
    return half(scale) * (fields(quants, 4, run=16) - 8)


def q4_1(blocks: Array) -> Array:
    scale, offset, quants = parts(blocks, 2, 2, 16)
    return half(scale) * fields(quants, 4, run=16) + half(offset)


def q5_0(blocks: Array) -> Array:
    scale, high, low = parts(blocks, 2, 4, 16)
    return half(scale) * (fields(low, 4, run=16) + 16 * fields(high, 1) - 16)


def q5_1(blocks: Array) -> Array:
    scale, offset, high, low = parts(blocks, 2, 2, 4, 16)
    return half(scale) * (fields(low, 4, run=16) + 16 * fields(high, 1)) + half(offset)


def q8_0(blocks: Array) -> Array:
    scale, quants = parts(blocks, 2, 32)
    return half(scale) * read(quants, jnp.int8)


def q2_k(blocks: Array) -> Array:
    groups, quants, scale, floor = parts(blocks, 16, 64, 2, 2)
    return plus(-half(floor) * (groups >> 4), times(half(scale) * (groups & 15), fields(quants, 2, run=32)))


def q3_k(blocks: Array) -> Array:
    high, low, groups_low, groups_high, scale = parts(blocks, 32, 64, 8, 4, 2)
    groups = fields(groups_low, 4, run=8) + 16 * fields(groups_high, 2, run=4) - 32
    return times(half(scale) * groups, fields(low, 2, run=32) + 4 * fields(high, 1, run=32) - 4)


def q4_k(blocks: Array) -> Array:
    head, quants = parts(blocks, 16, 128)
    return _with_six_bit_groups(head, fields(quants, 4, run=32))


def q5_k(blocks: Array) -> Array:
    head, high, low = parts(blocks, 16, 32, 128)
    return _with_six_bit_groups(head, fields(low, 4, run=32) + 16 * fields(high, 1, run=32))


def _with_six_bit_groups(head: Array, quants: Array) -> Array:
    scale, floor, scales, floors, nibbles = parts(head, 2, 2, 4, 4, 4)

    def eight(early: Array, late: Array) -> Array:
        # Groups 0 to 3 have a byte each, whose two spare bits top up the nibbles of groups 4 to 7.
        return jnp.concatenate([early & 63, late + 16 * (early >> 6)], axis=1)

    return plus(-half(floor) * eight(floors, nibbles >> 4), times(half(scale) * eight(scales, nibbles & 15), quants))


def q6_k(blocks: Array) -> Array:
    low, high, groups, scale = parts(blocks, 128, 64, 16, 2)
    return times(half(scale) * read(groups, jnp.int8), fields(low, 4, run=64) + 16 * fields(high, 2, run=32) - 32)


def tq1_0(blocks: Array) -> Array:
    first, second, last, scale = parts(blocks, 32, 16, 4, 2)
    return half(scale) * (jnp.concatenate([_trits(first, 5), _trits(second, 5), _trits(last, 4)], axis=1) - 1)


def _trits(run: Array, count: int) -> Array:
    """The leading base-3 digits of the fractions byte / 256: each byte's first, then each one's second, and so on."""
    powers = jnp.array([3 ** (digit + 1) for digit in range(count)], jnp.int32)
    return flat((run[:, None] * powers[:, None] >> 8) % 3)


def tq2_0(blocks: Array) -> Array:
    quants, scale = parts(blocks, 64, 2)
    return half(scale) * (fields(quants, 2, run=32) - 1)
