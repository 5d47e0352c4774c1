"""The types whose codes pick a value, or a short vector, from one of the `gguf` package's tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gguf import quants

from pallas_kernels.formats.format import BLOCK, BitFields, Codes, KernelFormat, cut, packed, unpacked
from pallas_kernels.formats.linear import Read, Scales, signed_groups, two_scales
from pallas_kernels.threads.arithmetic import count_ones, permute
from pallas_kernels.threads.instruction import as_float, word
from pallas_kernels.threads.memory import load

_ONES = 0x01010101


def _sixteen(size: int, bytes: int, values: Sequence[int], read: Read, scales: Scales) -> KernelFormat:
    """A table of 16 bytes stays in registers, where a permutation looks up four codes at once."""
    table = (np.array(values) + 128).astype(np.uint8).view(np.int32)

    def split(blocks: jax.Array) -> dict[str, jax.Array]:
        codes, others = read(blocks)
        return {"codes": packed(codes, 4)} | others

    def eight(codes: jax.Array) -> list[jax.Array]:
        within, halves = codes & 0x77777777, codes >> 1 & 0x44444444 | 0x32103210
        return [
            permute(permute(*table[:2], within >> shift), permute(*table[2:], within >> shift), halves >> shift)
            for shift in (0, 16)
        ]

    return KernelFormat(
        size, bytes, split, lambda f: Codes([x for w in f.words("codes") for x in eight(w)], 128, *scales(f))
    )


def _small_block(blocks: jax.Array) -> Any:
    return unpacked(blocks[:, -16:], 4, 16), {"scales": blocks[:, :-16]}


def _iq4_xs(blocks: jax.Array) -> Any:
    scale, high, low, codes = cut(blocks, 2, 2, 4, 128)
    return unpacked(codes, 4, 16), {"groups": (unpacked(low, 4) | unpacked(high, 2) << 4) - 32, BLOCK: scale}


def _powers_of_two(f: BitFields) -> Any:
    return ([as_float(f.bits("scales", 8 * i, 8) << 23) * 0.5 for i in range(2)],)


def _grid(source: Any, layout: str, unpack: Callable[[BitFields], Codes], entry: Any = lambda x: x) -> KernelFormat:
    """`layout` names a block's parts, as name:bytes. The table is read from memory, where it stays in the cache."""
    names, sizes = zip(*((name, int(size)) for name, size in (part.split(":") for part in layout.split())), strict=True)

    def split(blocks: jax.Array) -> dict[str, jax.Array]:
        fields = dict(zip(names, cut(blocks, *sizes), strict=True))
        if BLOCK not in fields:  # IQ1_M's scale is the top nibbles of its groups' words
            fields[BLOCK] = packed(fields["groups"][:, 1::2] >> 4, 4)
        return dict(sorted(fields.items(), key=lambda field: -field[1].shape[1]))

    @functools.cache
    def table() -> np.ndarray:
        source.init_grid()
        return entry(source.grid).astype(np.uint8).reshape(-1).view(np.int32)

    return KernelFormat(256, sum(sizes), split, unpack, table)


def _signed(f: BitFields, indices: list[jax.Array], signs: list[jax.Array], scales: list[jax.Array]) -> Codes:
    """Each of `signs` has a bit for eight weights, which are one or two entries of the table."""
    magnitudes = [x for index in indices for x in load(f.table, index, 64 // len(indices))]

    def codes(magnitude: jax.Array, four_signs: jax.Array) -> jax.Array:
        negative = (four_signs & 15) * 0x00204081 & _ONES
        return (magnitude ^ negative * 255 ^ word(0x80808080)) + negative

    return Codes([codes(x, signs[i // 2] >> 4 * (i % 2)) for i, x in enumerate(magnitudes)], 128, scales)


def _with_parity(seven: jax.Array) -> jax.Array:
    """The eighth sign makes the number of negative weights even."""
    return seven | count_ones(seven) << 7


def _odd(f: BitFields, share: float, name: str, places: Sequence[int], bits: int = 4) -> list[jax.Array]:
    return [f.half(BLOCK) * share * (2 * f.bits(name, at, bits) + 1).astype(jnp.float32) for at in places]


def _indices(f: BitFields, count: int, high_bits: int = 0) -> list[jax.Array]:
    low = [f.bits("codes", 8 * i, 8) for i in range(count)]
    return [x | f.bits("high", high_bits * i, high_bits) << 8 for i, x in enumerate(low)] if high_bits else low


def _sign_bytes(f: BitFields) -> list[jax.Array]:
    return [f.bits("signs", 8 * i, 8) for i in range(8)]


def _iq3_s(f: BitFields) -> Codes:
    return _signed(f, _indices(f, 16, 1), _sign_bytes(f), _odd(f, 1, "groups", (0, 4)))


def _iq2_s(f: BitFields) -> Codes:
    return _signed(f, _indices(f, 8, 2), _sign_bytes(f), _odd(f, 1 / 8, "groups", (0, 4, 8, 12)))


def _iq3_xxs(f: BitFields) -> Codes:
    signs = [_with_parity(f.bits("signs", at + 7 * i, 7)) for at in (0, 32) for i in range(4)]
    return _signed(f, _indices(f, 16), signs, _odd(f, 1 / 4, "signs", (28, 60)))


def _iq2_xs(f: BitFields) -> Codes:
    signs = [_with_parity(f.bits("codes", 16 * i + 9, 7)) for i in range(8)]
    return _signed(f, [f.bits("codes", 16 * i, 9) for i in range(8)], signs, _odd(f, 1 / 8, "groups", (0, 4, 8, 12)))


def _iq2_xxs(f: BitFields) -> Codes:
    indices = [f.bits("codes", at + 8 * i, 8) for at in (0, 64) for i in range(4)]
    signs = [_with_parity(f.bits("codes", at + 7 * i, 7)) for at in (32, 96) for i in range(4)]
    return _signed(f, indices, signs, _odd(f, 1 / 8, "codes", (60, 124)))


def _shifted(f: BitFields, highs: Sequence[int], downs: Sequence[int], scales: list[jax.Array]) -> Codes:
    """Weights of -1, 0 or 1, plus or minus an eighth, counted in eighths."""
    words = []
    for low, high, down in zip(_indices(f, 8), highs, downs, strict=True):
        up = (1 - f.bits("high", down, 1)) * (2 * _ONES)
        words += [x + up for x in load(f.table, low | f.bits("high", high, 3) << 8, 8)]
    return Codes(words, 9, scales)


def _iq1_s(f: BitFields) -> Codes:
    highs = [at + 3 * i for at in (0, 16) for i in range(4)]
    return _shifted(f, highs, [15] * 4 + [31] * 4, _odd(f, 1 / 8, "high", (12, 28), 3))


def _iq1_m(f: BitFields) -> Codes:
    return _shifted(f, range(0, 32, 4), range(3, 32, 4), _odd(f, 1 / 8, "groups", (0, 3, 6, 9), 3))


CODEBOOK = {
    "IQ4_NL": _sixteen(32, 18, quants.IQ4_NL.kvalues, _small_block, two_scales),
    "IQ4_XS": _sixteen(256, 136, quants.IQ4_NL.kvalues, _iq4_xs, signed_groups(2)),
    "MXFP4": _sixteen(32, 17, quants.MXFP4.kvalues, _small_block, _powers_of_two),
    "IQ3_S": _grid(quants.IQ3_S, "block:2 codes:64 high:8 signs:32 groups:4", _iq3_s),
    "IQ3_XXS": _grid(quants.IQ3_XXS, "block:2 codes:64 signs:32", _iq3_xxs),
    "IQ2_S": _grid(quants.IQ2_S, "block:2 codes:32 signs:32 high:8 groups:8", _iq2_s),
    "IQ2_XS": _grid(quants.IQ2_XS, "block:2 codes:64 groups:8", _iq2_xs),
    "IQ2_XXS": _grid(quants.IQ2_XXS, "block:2 codes:64", _iq2_xxs),
    "IQ1_S": _grid(quants.IQ1_S, "block:2 codes:32 high:16", _iq1_s, lambda x: 8 * x + 8),
    "IQ1_M": _grid(quants.IQ1_M, "codes:32 high:16 groups:8", _iq1_m, lambda x: 8 * x + 8),
}
