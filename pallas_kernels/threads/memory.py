"""Loads and stores at an address of each thread's own, in global or shared memory.

A buffer counts as a run of equal pieces, whatever its shape and type, so an access is aligned by construction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.threads.instruction import Instruction
from pallas_kernels.threads.opcodes import Opcode

Ref = Any


class Region(NamedTuple):
    """The part of a buffer from a byte on, which must be a multiple of 16. Loads and stores take it as a buffer."""

    buffer: Ref
    start: int = 0


def load(
    buffer: Ref, index: Any, size: int = 4, skip: int = 0, dtype: type = np.int32, once: bool = False
) -> list[jax.Array]:
    """Loads the words of piece `index + skip`, which has `size` bytes. One or two bytes give an unsigned number.

    `skip` is a constant, which costs no arithmetic. What is read only `once` stays out of the first-level cache.
    """
    if size > 16:
        parts = size // 16
        words = []
        for part in range(parts):
            words += load(buffer, index * parts, 16, skip * parts + part, dtype, once)
        return words
    opcode = Opcode.LOAD_ONCE if once else Opcode.LOAD
    return _access(opcode, (dtype,) * max(1, size // 4), buffer, index, size, skip)


def load_floats(buffer: Ref, index: Any, count: int = 1, skip: int = 0) -> list[jax.Array]:
    return load(buffer, index, 4 * count, skip, np.float32)


def load_float(buffer: Ref, index: Any, skip: int = 0) -> jax.Array:
    return load_floats(buffer, index, skip=skip)[0]


def load_int(buffer: Ref, index: Any, skip: int = 0) -> jax.Array:
    return load(buffer, index, skip=skip)[0]


def load_matrices(shared: Ref, index: jax.Array, skip: int = 0) -> list[jax.Array]:
    """Loads four matrices of 8 rows for the tensor cores, as a warp. Each lane names a row, a piece of 16 bytes.

    With g, t = divmod(lane, 4), a lane gets word t of row g of each matrix.
    """
    return _access(Opcode.LOAD_MATRICES, (np.int32,) * 4, shared, index, 16, skip)


def store(buffer: Ref, index: Any, values: Sequence[Any], size: int | None = None, skip: int = 0) -> None:
    """Stores up to four words as piece `index + skip`. With a `size` of 1 or 2, it stores a word's low bytes."""
    _access(Opcode.STORE, (), buffer, index, size or 4 * len(values), skip, values)


def barrier() -> None:
    """Waits for the whole block, whose stores to shared memory can then be read."""
    Instruction(Opcode.BARRIER).apply()


def _access(
    opcode: Opcode, results: tuple[type, ...], buffer: Ref, index: Any, size: int, skip: int, values: Sequence[Any] = ()
) -> list[jax.Array]:
    offset = skip * size
    if isinstance(buffer, Region):
        offset += buffer.start
        buffer = buffer.buffer
    if buffer.size * buffer.dtype.itemsize > size << 32:
        raise ValueError(f"a buffer of {buffer.size:,} elements is too large for a kernel's 32-bit indices")
    if isinstance(index, int):
        index = np.int32(index)
    return list(Instruction(opcode, results, (size, offset)).apply(buffer, index, *values))
