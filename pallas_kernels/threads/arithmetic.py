"""The instructions that JAX has no name for. A word holds four bytes or two 16-bit floats, the first one lowest."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.threads.control import across
from pallas_kernels.threads.instruction import Instruction, as_float, as_word, word

HALVES = {"f16": np.float16, "bf16": jnp.bfloat16}


def _one(ptx: str, result: type, meaning: Callable[..., np.ndarray]) -> Callable[..., jax.Array]:
    instruction = Instruction(ptx, (result,), meaning)
    return lambda *operands: instruction.apply(*(word(x) if isinstance(x, int) else x for x in operands))[0]


def parts_of(words: np.ndarray, dtype: Any, wide: type = np.float64) -> np.ndarray:
    """Splits each thread's word into the numbers that it holds."""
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
    lambda a, b, c: np.einsum("ij,ij->i", parts_of(a, np.uint8, np.int32), parts_of(b, np.int8, np.int32)) + c,
)
# Each of the selector's four low nibbles picks one of the eight bytes of two words.
permute = _one("prmt.b32 $0, $1, $2, $3;", np.int32, _permute)
_to_half = _one(
    "{ .reg .b16 h; cvt.rn.f16.f32 h, $1; cvt.u32.u16 $0, h; }", np.int32, lambda x: x.astype("f2").view("u2")
)
_from_half = [
    _one(
        f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; cvt.f32.f16 $0, h{i}; }}",
        np.float32,
        lambda x, i=i: parts_of(x, np.float16)[:, i],
    )
    for i in range(2)
]
_pair = {
    name: _one(ptx, np.int32, lambda a, b, dtype=HALVES[name]: _words(np.stack([a, b], axis=1), dtype))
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
