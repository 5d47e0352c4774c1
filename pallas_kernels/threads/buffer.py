"""Memory for the interpreter, which notices what a GPU would silently get wrong."""

from typing import Any

import numpy as np

# What stands in place of a thread's index.
NOBODY = -1
SEVERAL = -2


class KernelFault(Exception):
    """A kernel broke a rule of the hardware."""


class Buffer:
    """Remembers which thread wrote each element, and which read it, since the last barrier that covers it."""

    def __init__(self, contents: np.ndarray, writable: bool, copies: int = 1) -> None:
        """Shared memory has one of the `copies` for each block."""
        self.bytes = np.tile(np.ascontiguousarray(contents).reshape(-1).view(np.uint8), copies)
        self.size = contents.nbytes
        self._element = contents.itemsize
        self._copies = copies
        tracked = contents.size * copies if writable else 0
        self._writers = np.full(tracked, NOBODY, np.int32)
        self._readers = np.full(tracked, NOBODY, np.int32)

    def read(self, threads: np.ndarray, blocks: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        """Returns the bytes that each thread reads, as uint8 [threads, size]."""
        pieces = self._pieces(blocks, addresses, size)
        if len(self._writers):
            elements = self._elements(pieces, size)
            threads = threads[:, None]
            _require_own(self._writers[elements], threads, "reads what another writes")
            before = self._readers[elements]
            self._readers[elements] = threads
            shared = (self._readers[elements] != threads) | ((before != NOBODY) & (before != threads))
            self._readers[elements[shared]] = SEVERAL
        return self._view(size)[pieces]

    def write(self, threads: np.ndarray, blocks: np.ndarray, addresses: np.ndarray, values: np.ndarray) -> None:
        if not len(self._writers):
            raise KernelFault("a thread writes to an input")
        size = values.shape[1]
        pieces = self._pieces(blocks, addresses, size)
        elements = self._elements(pieces, size)
        threads = threads[:, None]
        _require_own(self._readers[elements], threads, "writes what another reads")
        _require_own(self._writers[elements], threads, "writes what another writes")
        self._writers[elements] = threads
        _require_own(self._writers[elements], threads, "writes what another writes")
        self._view(size)[pieces] = values

    def synchronise(self, blocks: np.ndarray) -> None:
        """Forgets the accesses of these blocks, which have passed a barrier."""
        for log in (self._writers, self._readers):
            log.reshape(self._copies, -1)[blocks] = NOBODY

    def _pieces(self, blocks: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        if addresses.max() + size > self.size:
            raise KernelFault(f"out of bounds: {size} bytes at {addresses.max()} in a buffer of {self.size}")
        if self._copies > 1:
            addresses = addresses + blocks * self.size
        return addresses // size

    def _elements(self, pieces: np.ndarray, size: int) -> np.ndarray:
        return (pieces * size // self._element)[:, None] + np.arange(max(1, size // self._element))

    def _view(self, size: int) -> np.ndarray:
        return self.bytes[: len(self.bytes) // size * size].reshape(-1, size)


def undefined(shape: Any) -> np.ndarray:
    """Returns memory that nobody has written. It is NaN as a float, and out of bounds as an index."""
    return np.full(shape.size * shape.dtype.itemsize, 255, np.uint8).view(shape.dtype).reshape(shape.shape)


def _require_own(others: np.ndarray, threads: np.ndarray, deed: str) -> None:
    clash = (others != NOBODY) & (others != threads)
    if clash.any():
        raise KernelFault(f"race: thread {threads[clash.any(axis=1)][0, 0]} {deed}")
