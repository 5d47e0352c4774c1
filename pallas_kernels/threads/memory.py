"""Loads and stores at an address of each thread's own, in global or shared memory.

A buffer counts as a run of equal pieces, whatever its shape and type, so an access is aligned by construction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.threads.instruction import Access, Instruction

Ref = Any
BARRIER = Instruction("bar.sync 0;", (), collective=True)


class Region(NamedTuple):
    """The part of a buffer from a byte on, which must be a multiple of 16. Loads and stores take it as a buffer."""

    buffer: Ref
    start: int = 0


def load(
    buffer: Ref, index: Any, size: int = 4, skip: int = 0, dtype: type = np.int32, once: bool = False
) -> list[jax.Array]:
    """The words of piece `index + skip`, of `size` bytes; or 1 or 2 bytes as an unsigned number.

    `skip` is a constant, which costs no arithmetic. What is read only `once` stays out of the first-level cache.
    """
    if size > 16:
        parts = size // 16
        return [x for i in range(parts) for x in load(buffer, index * parts, 16, skip * parts + i, dtype, once)]
    buffer, offset = _place(buffer, skip * size)
    count, hint = max(1, size // 4), ".nc.L1::no_allocate" if once else ""
    ptx = f"ld.SPACE{hint}{_type(buffer, size)} {_registers(0, count)}, [${count}+{offset}];"
    return list(Access(ptx, (dtype,) * count, size=size, offset=offset).apply(buffer, _index(index)))


def load_matrices(shared: Ref, index: jax.Array, skip: int = 0) -> list[jax.Array]:
    """Loads four matrices of 8 rows for the tensor cores, as a warp. Each lane names a row, a piece of 16 bytes.

    With g, t = divmod(lane, 4), a lane gets word t of row g of each matrix.
    """

    def deal(words: np.ndarray) -> np.ndarray:
        by_warp = words.reshape(4, -1, 4, 8)  # word, warp, matrix, row
        return by_warp.transpose(2, 1, 3, 0).reshape(4, -1)

    shared, offset = _place(shared, skip * 16)
    ptx = f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_registers(0, 4)}, [$4+{offset}];"
    return list(Access(ptx, (np.int32,) * 4, deal, collective=True, size=16, offset=offset).apply(shared, index))


def load_floats(buffer: Ref, index: Any, count: int = 1, skip: int = 0) -> list[jax.Array]:
    return load(buffer, index, 4 * count, skip, np.float32)


def store(buffer: Ref, index: Any, values: Sequence[Any], size: int | None = None, skip: int = 0) -> None:
    """Writes up to four words as a piece; or the low 1 or 2 bytes of one, if `size` says so."""
    size = size or 4 * len(values)
    buffer, offset = _place(buffer, skip * size)
    ptx = f"st.SPACE{_type(buffer, size)} [$0+{offset}], {_registers(1, len(values))};"
    Access(ptx, (), size=size, offset=offset).apply(buffer, _index(index), *values)


def barrier() -> None:
    """Waits for the whole block, whose stores to shared memory can then be read."""
    BARRIER.apply()


def _place(buffer: Ref, offset: int) -> tuple[Ref, int]:
    return (buffer.buffer, buffer.start + offset) if isinstance(buffer, Region) else (buffer, offset)


def _index(index: Any) -> Any:
    return np.int32(index) if isinstance(index, int) else index


def _type(buffer: Ref, size: int) -> str:
    if buffer.size * buffer.dtype.itemsize > size << 32:
        raise ValueError(f"a buffer of {buffer.size:,} elements is too large for a kernel's 32-bit indices")
    return {1: ".u8", 2: ".u16", 4: ".b32", 8: ".v2.b32", 16: ".v4.b32"}[size]


def _registers(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"
