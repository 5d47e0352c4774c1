"""The types whose weights are floats, or small integers times a scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formats.format import (
    BLOCK,
    BitFields,
    Codes,
    Floats,
    KernelFormat,
    pack_bits,
    split_bytes,
    unpack_bits,
)

Read = Callable[[jax.Array], tuple[jax.Array, dict[str, jax.Array]]]  # a block's codes, and its other fields
Scales = Callable[[BitFields], tuple[Any, ...]]  # a unit's scales, and its mins if it has any


def _floats(type: str, size: int) -> KernelFormat:
    def unpack(fields: BitFields) -> Floats:
        return Floats(fields.words("values"), type)

    return KernelFormat(1, size, lambda blocks: {"values": blocks}, unpack)


def _linear(
    size: int, bytes: int, planes: tuple[int, ...], zero_point: int, read: Read, scales: Scales
) -> KernelFormat:
    """Describes a type whose blocks have `size` weights in so many `bytes`.

    A code's bits lie in `planes` of so many bits, where one shift and one mask give four consecutive codes.
    """
    lowest = [sum(planes[:index]) for index in range(len(planes))]

    def split(blocks: jax.Array) -> dict[str, jax.Array]:
        codes, others = read(blocks)
        return {
            f"bit {low}": pack_bits(codes >> low, bits, 4) for low, bits in zip(lowest, planes, strict=True)
        } | others

    def four_codes(fields: BitFields, index: int) -> jax.Array:
        result: Any = None
        for low, bits in zip(lowest, planes, strict=True):
            word_index, field = divmod(index, 8 // bits)
            plane = fields.words(f"bit {low}")[word_index]
            if bits < 8:
                shift = field * bits - low
                plane = plane >> shift if shift >= 0 else plane << -shift
                plane = plane & (((1 << bits) - 1) * 0x01010101 << low)
            result = plane if result is None else result | plane
        return result

    def unpack(fields: BitFields) -> Codes:
        return Codes([four_codes(fields, index) for index in range(16)], zero_point, *scales(fields))

    return KernelFormat(size, bytes, split, unpack)


def _plain(bits: int, run: int, name: str = "scales") -> Read:
    return lambda blocks: (unpack_bits(blocks[:, 2:], bits, run), {name: blocks[:, :2]})


def _q8_0(blocks: jax.Array) -> Any:
    return blocks[:, 2:] ^ 128, {"scales": blocks[:, :2]}


def _q4_1(blocks: jax.Array) -> Any:
    return unpack_bits(blocks[:, 4:], 4, 16), {"scales": blocks[:, :4]}


def _q5(blocks: jax.Array) -> Any:
    return unpack_bits(blocks[:, -16:], 4, 16) | unpack_bits(blocks[:, -20:-16], 1) << 4, {"scales": blocks[:, :-20]}


def _q2_k(blocks: jax.Array) -> Any:
    groups, codes, scales = split_bytes(blocks, 16, 64, 4)
    return unpack_bits(codes, 2, 32), {"groups": groups, BLOCK: scales}


def _q3_k(blocks: jax.Array) -> Any:
    high, low, groups_low, groups_high, scale = split_bytes(blocks, 32, 64, 8, 4, 2)
    groups = (unpack_bits(groups_low, 4, 8) | unpack_bits(groups_high, 2, 4) << 4) - 32
    return unpack_bits(low, 2, 32) | unpack_bits(high, 1, 32) << 2, {"groups": groups, BLOCK: scale}


def _q4_k_or_q5_k(blocks: jax.Array) -> Any:
    scales, groups, mins, nibbles, rest = split_bytes(blocks, 4, 4, 4, 4, 128)
    codes = unpack_bits(rest[:, -128:], 4, 32)
    if rest.shape[1] > 128:
        codes |= unpack_bits(rest[:, :32], 1, 32) << 4
    # Of the eight 6-bit scales and mins, the last four are spread over the nibbles and the others' top bits.
    groups = jnp.hstack([groups & 63, nibbles & 15 | groups >> 6 << 4])
    mins = jnp.hstack([mins & 63, nibbles >> 4 | mins >> 6 << 4])
    return codes, {"groups": groups, "mins": mins, BLOCK: scales}


def _q6_k(blocks: jax.Array) -> Any:
    low, high, groups, scale = split_bytes(blocks, 128, 64, 16, 2)
    return unpack_bits(low, 4, 64) | unpack_bits(high, 2, 32) << 4, {"groups": groups, BLOCK: scale}


def _tq2_0(blocks: jax.Array) -> Any:
    return unpack_bits(blocks[:, :64], 2, 32), {BLOCK: blocks[:, 64:]}


def two_scales(fields: BitFields) -> Any:
    return ([fields.half("scales", i) for i in range(2)],)


def signed_groups(count: int) -> Scales:
    return lambda fields: ([fields.half(BLOCK) * fields.number("groups", 8 * i, 8, signed=True) for i in range(count)],)


def _scales_and_offsets(fields: BitFields) -> Any:
    return [fields.half("scales", i) for i in (0, 2)], [-fields.half("scales", i) for i in (1, 3)]


def _nibble_groups(fields: BitFields) -> Any:
    scales = [fields.half(BLOCK, 0) * fields.number("groups", 8 * i, 4) for i in range(4)]
    mins = [fields.half(BLOCK, 1) * fields.number("groups", 8 * i + 4, 4) for i in range(4)]
    return scales, mins


def _byte_groups(fields: BitFields) -> Any:
    scales = [fields.half(BLOCK, 0) * fields.number("groups", 8 * i, 8) for i in range(2)]
    mins = [fields.half(BLOCK, 1) * fields.number("mins", 8 * i, 8) for i in range(2)]
    return scales, mins


def _one_scale(name: str) -> Scales:
    return lambda fields: ([fields.half(name)] * 2,)


def _plus_or_minus(fields: BitFields) -> Any:
    """Makes a code of 0 the negated scale, and a code of 1 the scale."""
    return [2 * fields.half(BLOCK)] * 2, [fields.half(BLOCK)] * 2


LINEAR = {
    "F32": _floats("f32", 4),
    "F16": _floats("f16", 2),
    "BF16": _floats("bf16", 2),
    "Q8_0": _linear(32, 34, (8,), 128, _q8_0, two_scales),
    "Q4_0": _linear(32, 18, (4,), 8, _plain(4, 16), two_scales),
    "Q4_1": _linear(32, 20, (4,), 0, _q4_1, _scales_and_offsets),
    "Q5_0": _linear(32, 22, (4, 1), 16, _q5, two_scales),
    "Q5_1": _linear(32, 24, (4, 1), 0, _q5, _scales_and_offsets),
    "Q2_0": _linear(64, 18, (2,), 1, _plain(2, 1), _one_scale("scales")),
    "Q1_0": _linear(128, 18, (1,), 0, _plain(1, 1, BLOCK), _plus_or_minus),
    "TQ2_0": _linear(256, 66, (2,), 1, _tq2_0, _one_scale(BLOCK)),
    "Q2_K": _linear(256, 84, (2,), 0, _q2_k, _nibble_groups),
    "Q3_K": _linear(256, 110, (2, 1), 4, _q3_k, signed_groups(4)),
    "Q4_K": _linear(256, 144, (4,), 0, _q4_k_or_q5_k, _byte_groups),
    "Q5_K": _linear(256, 176, (4, 1), 0, _q4_k_or_q5_k, _byte_groups),
    "Q6_K": _linear(256, 210, (4, 2), 32, _q6_k, signed_groups(4)),
}
