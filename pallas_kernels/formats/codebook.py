"""The types whose codes pick a value, or a short vector, from one of the `gguf` package's tables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gguf import quants

from pallas_kernels.formats.format import BLOCK, BitFields, Codes, KernelFormat, pack_bits, split_bytes, unpack_bits
from pallas_kernels.formats.linear import Read, Scales, signed_groups, two_scales
from pallas_kernels.threads.arithmetic import as_float, permute_bytes, popcount, word
from pallas_kernels.threads.memory import load

_ONES = 0x01010101


def _value_table(size: int, bytes: int, values: Sequence[int], read: Read, scales: Scales) -> KernelFormat:
    """Describes a type with 16 values. They stay in registers, where a permutation looks up four codes at once."""
    table = (np.array(values) + 128).astype(np.uint8).view(np.int32)

    def split(blocks: jax.Array) -> dict[str, jax.Array]:
        codes, others = read(blocks)
        return {"codes": pack_bits(codes, 4)} | others

    def look_up_eight(codes: jax.Array) -> list[jax.Array]:
        index_in_half = codes & 0x77777777
        half_selector = codes >> 1 & 0x44444444 | 0x32103210
        words = []
        for shift in (0, 16):
            from_low_half = permute_bytes(*table[:2], index_in_half >> shift)
            from_high_half = permute_bytes(*table[2:], index_in_half >> shift)
            words.append(permute_bytes(from_low_half, from_high_half, half_selector >> shift))
        return words

    def unpack(fields: BitFields) -> Codes:
        words = [four for codes in fields.words("codes") for four in look_up_eight(codes)]
        return Codes(words, 128, *scales(fields))

    return KernelFormat(size, bytes, split, unpack)


def _small_block(blocks: jax.Array) -> Any:
    return unpack_bits(blocks[:, -16:], 4, 16), {"scales": blocks[:, :-16]}


def _iq4_xs(blocks: jax.Array) -> Any:
    scale, high, low, codes = split_bytes(blocks, 2, 2, 4, 128)
    return unpack_bits(codes, 4, 16), {"groups": (unpack_bits(low, 4) | unpack_bits(high, 2) << 4) - 32, BLOCK: scale}


def _powers_of_two(fields: BitFields) -> Any:
    return ([as_float(fields.bits("scales", 8 * i, 8) << 23) * 0.5 for i in range(2)],)


def _grid(source: Any, layout: str, unpack: Callable[[BitFields], Codes], entry: Any = lambda x: x) -> KernelFormat:
    """Describes a type whose codes pick short vectors. Its table is read from memory, where it stays in the cache.

    `layout` names a block's parts, as name:bytes.
    """
    parts = dict(part.split(":") for part in layout.split())
    sizes = [int(size) for size in parts.values()]

    def split(blocks: jax.Array) -> dict[str, jax.Array]:
        fields = dict(zip(parts, split_bytes(blocks, *sizes), strict=True))
        if BLOCK not in fields:  # IQ1_M's scale is the top nibbles of its groups' words
            fields[BLOCK] = pack_bits(fields["groups"][:, 1::2] >> 4, 4)
        return dict(sorted(fields.items(), key=lambda field: -field[1].shape[1]))

    @functools.cache
    def table() -> np.ndarray:
        source.init_grid()
        return entry(source.grid).astype(np.uint8).reshape(-1).view(np.int32)

    return KernelFormat(256, sum(sizes), split, unpack, table)


def _signed(fields: BitFields, indices: list[jax.Array], signs: list[jax.Array], scales: list[jax.Array]) -> Codes:
    """Looks up magnitudes and gives them signs. Each of `signs` has a bit for eight weights."""
    magnitudes = [x for index in indices for x in load(fields.table, index, 64 // len(indices))]

    def codes(magnitude: jax.Array, four_signs: jax.Array) -> jax.Array:
        negative = (four_signs & 15) * 0x00204081 & _ONES
        return (magnitude ^ negative * 255 ^ word(0x80808080)) + negative

    return Codes([codes(x, signs[i // 2] >> 4 * (i % 2)) for i, x in enumerate(magnitudes)], 128, scales)


def _with_parity(seven: jax.Array) -> jax.Array:
    """Adds the eighth sign, which makes the number of negative weights even."""
    return seven | popcount(seven) << 7


def _odd_scales(fields: BitFields, share: float, name: str, offsets: Sequence[int], bits: int = 4) -> list[jax.Array]:
    """Returns the scales that are odd multiples of a `share` of the block's scale."""
    return [fields.half(BLOCK) * share * (2 * fields.bits(name, at, bits) + 1).astype(jnp.float32) for at in offsets]


def _indices(fields: BitFields, count: int, high_bits: int = 0) -> list[jax.Array]:
    low = [fields.bits("codes", 8 * i, 8) for i in range(count)]
    return [x | fields.bits("high", high_bits * i, high_bits) << 8 for i, x in enumerate(low)] if high_bits else low


def _sign_bytes(fields: BitFields) -> list[jax.Array]:
    return [fields.bits("signs", 8 * i, 8) for i in range(8)]


def _iq3_s(fields: BitFields) -> Codes:
    return _signed(fields, _indices(fields, 16, 1), _sign_bytes(fields), _odd_scales(fields, 1, "groups", (0, 4)))


def _iq2_s(fields: BitFields) -> Codes:
    return _signed(
        fields, _indices(fields, 8, 2), _sign_bytes(fields), _odd_scales(fields, 1 / 8, "groups", (0, 4, 8, 12))
    )


def _iq3_xxs(fields: BitFields) -> Codes:
    signs = [_with_parity(fields.bits("signs", at + 7 * i, 7)) for at in (0, 32) for i in range(4)]
    return _signed(fields, _indices(fields, 16), signs, _odd_scales(fields, 1 / 4, "signs", (28, 60)))


def _iq2_xs(fields: BitFields) -> Codes:
    signs = [_with_parity(fields.bits("codes", 16 * i + 9, 7)) for i in range(8)]
    return _signed(
        fields,
        [fields.bits("codes", 16 * i, 9) for i in range(8)],
        signs,
        _odd_scales(fields, 1 / 8, "groups", (0, 4, 8, 12)),
    )


def _iq2_xxs(fields: BitFields) -> Codes:
    indices = [fields.bits("codes", at + 8 * i, 8) for at in (0, 64) for i in range(4)]
    signs = [_with_parity(fields.bits("codes", at + 7 * i, 7)) for at in (32, 96) for i in range(4)]
    return _signed(fields, indices, signs, _odd_scales(fields, 1 / 8, "codes", (60, 124)))


def _shifted(fields: BitFields, highs: Sequence[int], downs: Sequence[int], scales: list[jax.Array]) -> Codes:
    """Looks up weights of -1, 0 or 1, plus or minus an eighth, counted in eighths."""
    words = []
    for low, high, down in zip(_indices(fields, 8), highs, downs, strict=True):
        up = (1 - fields.bits("high", down, 1)) * (2 * _ONES)
        words += [x + up for x in load(fields.table, low | fields.bits("high", high, 3) << 8, 8)]
    return Codes(words, 9, scales)


def _iq1_s(fields: BitFields) -> Codes:
    highs = [at + 3 * i for at in (0, 16) for i in range(4)]
    return _shifted(fields, highs, [15] * 4 + [31] * 4, _odd_scales(fields, 1 / 8, "high", (12, 28), 3))


def _iq1_m(fields: BitFields) -> Codes:
    return _shifted(fields, range(0, 32, 4), range(3, 32, 4), _odd_scales(fields, 1 / 8, "groups", (0, 3, 6, 9), 3))


CODEBOOK = {
    "IQ4_NL": _value_table(32, 18, quants.IQ4_NL.kvalues, _small_block, two_scales),
    "IQ4_XS": _value_table(256, 136, quants.IQ4_NL.kvalues, _iq4_xs, signed_groups(2)),
    "MXFP4": _value_table(32, 17, quants.MXFP4.kvalues, _small_block, _powers_of_two),
    "IQ3_S": _grid(quants.IQ3_S, "block:2 codes:64 high:8 signs:32 groups:4", _iq3_s),
    "IQ3_XXS": _grid(quants.IQ3_XXS, "block:2 codes:64 signs:32", _iq3_xxs),
    "IQ2_S": _grid(quants.IQ2_S, "block:2 codes:32 signs:32 high:8 groups:8", _iq2_s),
    "IQ2_XS": _grid(quants.IQ2_XS, "block:2 codes:64 groups:8", _iq2_xs),
    "IQ2_XXS": _grid(quants.IQ2_XXS, "block:2 codes:64", _iq2_xxs),
    "IQ1_S": _grid(quants.IQ1_S, "block:2 codes:32 high:16", _iq1_s, lambda x: 8 * x + 8),
    "IQ1_M": _grid(quants.IQ1_M, "codes:32 high:16 groups:8", _iq1_m, lambda x: 8 * x + 8),
}
