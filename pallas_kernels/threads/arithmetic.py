"""The instructions that JAX has no name for. A word holds four bytes or two 16-bit floats, the first one lowest."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.control import across
from pallas_kernels.threads.instruction import Instruction, as_float, as_word, register_lists, word

_HALVES = {"f16": np.float16, "bf16": jnp.bfloat16}


def _one(ptx: str, result: type, meaning: Callable[..., np.ndarray]) -> Callable[..., jax.Array]:
    instruction = Instruction(ptx, (result,), meaning)
    return lambda *operands: instruction.apply(*(word(x) if isinstance(x, int) else x for x in operands))[0]


def _parts(words: np.ndarray, dtype: Any, wide: type = np.float64) -> np.ndarray:
    return np.ascontiguousarray(words).view(dtype).reshape(len(words), -1).astype(wide)


def _words(parts: np.ndarray, dtype: Any) -> np.ndarray:
    return np.ascontiguousarray(parts.astype(dtype)).view(np.int32).ravel()


def _permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    nibbles = selector[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(np.stack([low, high], axis=1).view(np.int8), nibbles & 7, axis=1)
    return _words(np.where(nibbles & 8, picked >> 7, picked), np.int8)


# Rounded once, where the compiler might or might not fuse a * b + c.
fma = _one("fma.rn.f32 $0, $1, $2, $3;", np.float32, lambda a, b, c: a.astype(np.float64) * b + c)
exp2 = _one("ex2.approx.ftz.f32 $0, $1;", np.float32, np.exp2)
_reciprocal = _one("rcp.approx.ftz.f32 $0, $1;", np.float32, np.reciprocal)
# Unlike JAX's maximum, which needs sm_80, this ignores a NaN.
larger = _one("max.f32 $0, $1, $2;", np.float32, np.fmax)
count_ones = _one("popc.b32 $0, $1;", np.int32, lambda x: np.bitwise_count(x.view(np.uint32)))
nearest = _one("cvt.rni.s32.f32 $0, $1;", np.int32, lambda x: np.rint(np.nan_to_num(x)))
# Unsigned bytes, signed bytes, and a sum that their products are added to.
dot_bytes = _one(
    "dp4a.u32.s32 $0, $1, $2, $3;",
    np.int32,
    lambda a, b, c: np.einsum("ij,ij->i", _parts(a, np.uint8, np.int32), _parts(b, np.int8, np.int32)) + c,
)
# Each of the selector's four low nibbles picks one of the eight bytes of two words.
permute = _one("prmt.b32 $0, $1, $2, $3;", np.int32, _permute)
fma_pairs = _one(
    "fma.rn.f16x2 $0, $1, $2, $3;",
    np.int32,
    lambda a, b, c: _words(_parts(a, np.float16) * _parts(b, np.float16) + _parts(c, np.float16), np.float16),
)
subtract_pairs = _one(
    "sub.rn.f16x2 $0, $1, $2;", np.int32, lambda a, b: _words(_parts(a, np.float16) - _parts(b, np.float16), np.float16)
)
_to_half = _one(
    "{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.u32.u16 $0, h; }", np.int32, lambda x: x.astype("f2").view("u2")
)
_from_half = [
    _one(
        f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{i}; }}",
        np.float32,
        lambda x, i=i: _parts(x, np.float16)[:, i],
    )
    for i in range(2)
]
_pair = {
    name: _one(ptx, np.int32, lambda a, b, dtype=_HALVES[name]: _words(np.stack([a, b], axis=1), dtype))
    for name, ptx in {
        # Turing lacks cvt.rn.f16x2.f32. Elsewhere ptxas makes that one instruction of these three.
        "f16": "{ .reg .b16 h0, h1; cvt.rn.f16.f32 h0, $1; cvt.rn.f16.f32 h1, $2; mov.b32 $0, {h0, h1}; }",
        "bf16": "cvt.rn.bf16x2.f32 $0, $2, $1;",
    }.items()
}


def widen(pair: jax.Array, which: int, type: str = "f16") -> jax.Array:
    return _from_half[which](pair) if type == "f16" else as_float(pair & word(0xFFFF0000) if which else pair << 16)


def narrow(value: jax.Array, type: str = "f16") -> jax.Array:
    """The nearest 16-bit float, in the low half of a word."""
    if type == "f16":
        return _to_half(value)
    bits = as_word(value)
    return jax.lax.select(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF, np.int32(0x7FC0))


def pair(first: jax.Array, second: Any, type: str = "f16") -> jax.Array:
    """Two `narrow` numbers in a word. BF16 needs sm_80."""
    return _pair[type](first, second)


def byte_value(bytes: jax.Array, which: int, zero: int) -> jax.Array:
    """An unsigned byte less `zero`, as a float. Setting it into the mantissa of 2^23 is faster than a conversion."""
    return as_float(permute(bytes, 0x4B000000, 0x7440 + which)) - np.float32(2**23 + zero)


def mma(
    c: Sequence[jax.Array], a: Sequence[jax.Array], b: Sequence[jax.Array], target: Target, type: str = "f16"
) -> list[jax.Array]:
    """c [16, 8] + a [16, 16] @ b [16, 8] on the tensor cores, spread over a warp.

    With g, t = divmod(lane, 4), a lane has columns 2t and 2t + 1 of c, in row g and then in row g + 8. Of the 16
    terms of a sum it has two pairs, of its own: a holds the first pair for rows g and g + 8 and then the second
    pair, and b holds the two pairs for column g.
    """
    if target.is_turing:
        first_pairs = _mma(1, type).apply(*a[:2], b[0], *c)
        return list(_mma(1, type).apply(*a[2:], b[1], *first_pairs))
    return list(_mma(2, type).apply(*a, *b, *c))


@functools.cache
def _mma(pairs: int, type: str) -> Instruction:
    """The form in which each lane has so many pairs of terms."""

    def meaning(*registers: np.ndarray) -> list[np.ndarray]:
        tiles = [_parts(x, _HALVES[type]).reshape(-1, 8, 8) for x in registers[: 3 * pairs]]
        a = np.block([tiles[0 : 2 * pairs : 2], tiles[1 : 2 * pairs : 2]])
        product = a @ np.block(tiles[2 * pairs :]).mT
        return [c + product[:, 8 * (i // 2) :][:, :8, i % 2 :: 2].ravel() for i, c in enumerate(registers[3 * pairs :])]

    operands = register_lists(4, 2 * pairs, pairs, 4)
    ptx = f"mma.sync.aligned.m16n8k{8 * pairs}.row.col.f32.{type}.{type}.f32 {operands};"
    return Instruction(ptx, (np.float32,) * 4, meaning, collective=True)


def peak(values: Sequence[jax.Array], lanes: int = 1) -> jax.Array:
    """The largest magnitude among these values of so many lanes. Compared as bits, a NaN is the largest of all."""
    own = functools.reduce(jnp.maximum, (as_word(value) & 0x7FFFFFFF for value in values))
    return as_float(across(jnp.maximum, own, lanes))


def sigmoid(x: jax.Array) -> jax.Array:
    return _reciprocal(1 + exp2(x * -math.log2(math.e)))


def total(values: Sequence[jax.Array]) -> jax.Array:
    return sum(values[1:], values[0])


def dot(first: Sequence[jax.Array], second: Sequence[jax.Array], start: Any = None) -> jax.Array:
    for a, b in zip(first, second, strict=True):
        start = a * b if start is None else fma(a, b, start)
    return start
