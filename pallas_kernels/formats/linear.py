"""The types whose weights are floats, or small integers times a scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.formats.format import BLOCK, BitFields, Codes, Floats, KernelFormat, cut, packed, unpacked

Read = Callable[[jax.Array], tuple[jax.Array, dict[str, jax.Array]]]  # a block's codes, and its other fields
Scales = Callable[[BitFields], tuple[Any, ...]]  # a unit's scales, and its floors if it has any


def _floats(type: str, size: int) -> KernelFormat:
    return KernelFormat(1, size, lambda blocks: {"values": blocks}, lambda f: Floats(f.words("values"), type))


def _linear(size: int, bytes: int, planes: tuple[int, ...], zero: int, read: Read, scales: Scales) -> KernelFormat:
    """A code's bits lie in `planes` of so many bits, where one shift and one mask give four consecutive codes."""
    lowest = [sum(planes[:index]) for index in range(len(planes))]

    def split(blocks: jax.Array) -> dict[str, jax.Array]:
        codes, others = read(blocks)
        return {f"bit {low}": packed(codes >> low, bits, 4) for low, bits in zip(lowest, planes, strict=True)} | others

    def four(f: BitFields, index: int) -> jax.Array:
        result: Any = None
        for low, bits in zip(lowest, planes, strict=True):
            which, field = divmod(index, 8 // bits)
            word, shift = f.words(f"bit {low}")[which], field * bits - low
            if bits < 8:
                word = (word >> shift if shift >= 0 else word << -shift) & (((1 << bits) - 1) * 0x01010101 << low)
            result = word if result is None else result | word
        return result

    return KernelFormat(size, bytes, split, lambda f: Codes([four(f, index) for index in range(16)], zero, *scales(f)))


def _plain(bits: int, run: int, name: str = "scales") -> Read:
    return lambda blocks: (unpacked(blocks[:, 2:], bits, run), {name: blocks[:, :2]})


def _q8_0(blocks: jax.Array) -> Any:
    return blocks[:, 2:] ^ 128, {"scales": blocks[:, :2]}


def _q4_1(blocks: jax.Array) -> Any:
    return unpacked(blocks[:, 4:], 4, 16), {"scales": blocks[:, :4]}


def _q5(blocks: jax.Array) -> Any:
    return unpacked(blocks[:, -16:], 4, 16) | unpacked(blocks[:, -20:-16], 1) << 4, {"scales": blocks[:, :-20]}


def _q2_k(blocks: jax.Array) -> Any:
    groups, codes, scales = cut(blocks, 16, 64, 4)
    return unpacked(codes, 2, 32), {"groups": groups, BLOCK: scales}


def _q3_k(blocks: jax.Array) -> Any:
    high, low, groups_low, groups_high, scale = cut(blocks, 32, 64, 8, 4, 2)
    groups = (unpacked(groups_low, 4, 8) | unpacked(groups_high, 2, 4) << 4) - 32
    return unpacked(low, 2, 32) | unpacked(high, 1, 32) << 2, {"groups": groups, BLOCK: scale}


def _q4_k_or_q5_k(blocks: jax.Array) -> Any:
    scales, groups, floors, nibbles, rest = cut(blocks, 4, 4, 4, 4, 128)
    codes = unpacked(rest[:, -128:], 4, 32)
    if rest.shape[1] > 128:
        codes |= unpacked(rest[:, :32], 1, 32) << 4
    groups, floors = (
        jnp.hstack([x & 63, late | x >> 6 << 4]) for x, late in [(groups, nibbles & 15), (floors, nibbles >> 4)]
    )
    return codes, {"groups": groups, "floors": floors, BLOCK: scales}


def _q6_k(blocks: jax.Array) -> Any:
    low, high, groups, scale = cut(blocks, 128, 64, 16, 2)
    return unpacked(low, 4, 64) | unpacked(high, 2, 32) << 4, {"groups": groups, BLOCK: scale}


def _tq2_0(blocks: jax.Array) -> Any:
    return unpacked(blocks[:, :64], 2, 32), {BLOCK: blocks[:, 64:]}


def two_scales(f: BitFields) -> Any:
    return ([f.half("scales", i) for i in range(2)],)


def signed_groups(count: int) -> Scales:
    return lambda f: ([f.half(BLOCK) * f.number("groups", 8 * i, 8, signed=True) for i in range(count)],)


def _scales_and_offsets(f: BitFields) -> Any:
    return [f.half("scales", i) for i in (0, 2)], [-f.half("scales", i) for i in (1, 3)]


def _nibble_groups(f: BitFields) -> Any:
    return tuple([f.half(BLOCK, j) * f.number("groups", 8 * i + 4 * j, 4) for i in range(4)] for j in range(2))


def _byte_groups(f: BitFields) -> Any:
    return tuple(
        [f.half(BLOCK, j) * f.number(x, 8 * i, 8) for i in range(2)] for j, x in enumerate(("groups", "floors"))
    )


LINEAR = {
    "F32": _floats("f32", 4),
    "F16": _floats("f16", 2),
    "BF16": _floats("bf16", 2),
    "Q8_0": _linear(32, 34, (8,), 128, _q8_0, two_scales),
    "Q4_0": _linear(32, 18, (4,), 8, _plain(4, 16), two_scales),
    "Q4_1": _linear(32, 20, (4,), 0, _q4_1, _scales_and_offsets),
    "Q5_0": _linear(32, 22, (4, 1), 16, _q5, two_scales),
    "Q5_1": _linear(32, 24, (4, 1), 0, _q5, _scales_and_offsets),
    "Q2_0": _linear(64, 18, (2,), 1, _plain(2, 1), lambda f: ([f.half("scales")] * 2,)),
    "Q1_0": _linear(128, 18, (1,), 0, _plain(1, 1, BLOCK), lambda f: ([2 * f.half(BLOCK)] * 2, [f.half(BLOCK)] * 2)),
    "TQ2_0": _linear(256, 66, (2,), 1, _tq2_0, lambda f: ([f.half(BLOCK)] * 2,)),
    "Q2_K": _linear(256, 84, (2,), 0, _q2_k, _nibble_groups),
    "Q3_K": _linear(256, 110, (2, 1), 4, _q3_k, signed_groups(4)),
    "Q4_K": _linear(256, 144, (4,), 0, _q4_k_or_q5_k, _byte_groups),
    "Q5_K": _linear(256, 176, (4, 1), 0, _q4_k_or_q5_k, _byte_groups),
    "Q6_K": _linear(256, 210, (4, 2), 32, _q6_k, signed_groups(4)),
}
