"""A thread's arithmetic, beyond what JAX has. `opcodes` says what each instruction does."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.threads.control import warp_reduce
from pallas_kernels.threads.instruction import Instruction
from pallas_kernels.threads.opcodes import Opcode


def word(bits: int) -> np.int32:
    """Makes an int32 constant of 32 bits, which may have their top bit set."""
    return np.uint32(bits).view(np.int32)


def as_float(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def as_word(value: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(value, jnp.int32)


def _function(opcode: Opcode, result: type, *constants: int) -> Callable[..., jax.Array]:
    """Wraps an instruction that has one result. An operand may be a Python integer."""
    instruction = Instruction(opcode, (result,), constants)
    return lambda *operands: instruction.apply(*(word(x) if isinstance(x, int) else x for x in operands))[0]


fma = _function(Opcode.FMA, np.float32)  # the compiler might or might not fuse a * b + c
exp2 = _function(Opcode.EXP2, np.float32)
maximum = _function(Opcode.MAXIMUM, np.float32)  # JAX's maximum of floats needs sm_80
popcount = _function(Opcode.POPCOUNT, np.int32)
round_to_int = _function(Opcode.ROUND_TO_INT, np.int32)
dot_bytes = _function(Opcode.DOT_BYTES, np.int32)
permute_bytes = _function(Opcode.PERMUTE_BYTES, np.int32)


def from_half(pair: jax.Array, half: int, type: str = "f16") -> jax.Array:
    """Converts one of the two 16-bit floats in a word to F32."""
    if type == "f16":
        return _function(Opcode.FROM_F16, np.float32, half)(pair)
    if half == 0:
        return as_float(pair << 16)
    return as_float(pair & word(0xFFFF0000))


def to_half(value: jax.Array, type: str = "f16") -> jax.Array:
    """Rounds to the nearest 16-bit float, in the low half of a word."""
    if type == "f16":
        return _function(Opcode.TO_F16, np.int32)(value)
    bits = as_word(value)
    is_number = value == value
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF
    return jax.lax.select(is_number, rounded, np.int32(0x7FC0))


def pack_halves(first: jax.Array, second: Any, type: str = "f16") -> jax.Array:
    """Rounds two floats to 16 bits each, in one word. BF16 needs sm_80."""
    opcode = Opcode.PACK_F16 if type == "f16" else Opcode.PACK_BF16
    return _function(opcode, np.int32)(first, second)


def byte_value(bytes: jax.Array, index: int, zero_point: int) -> jax.Array:
    """Returns one unsigned byte of a word, less `zero_point`, as a float.

    It sets the byte into the mantissa of 2^23, which is faster than a conversion.
    """
    return as_float(permute_bytes(bytes, 0x4B000000, 0x7440 + index)) - np.float32(2**23 + zero_point)


def abs_max(values: Sequence[jax.Array], lanes: int = 1) -> jax.Array:
    """Returns the largest magnitude among these values of so many lanes. A NaN is the largest, as bits are compared."""
    largest = functools.reduce(jnp.maximum, (as_word(value) & 0x7FFFFFFF for value in values))
    return as_float(warp_reduce(jnp.maximum, largest, lanes))


def sigmoid(x: jax.Array) -> jax.Array:
    return _function(Opcode.RECIPROCAL, np.float32)(1 + exp2(x * -math.log2(math.e)))


def ordered_sum(values: Sequence[jax.Array]) -> jax.Array:
    """Adds values from the first to the last."""
    return sum(values[1:], values[0])


def dot(first: Sequence[jax.Array], second: Sequence[jax.Array], start: Any = None) -> jax.Array:
    """Adds the products to any `start`, from the first to the last."""
    for a, b in zip(first, second, strict=True):
        start = a * b if start is None else fma(a, b, start)
    return start
