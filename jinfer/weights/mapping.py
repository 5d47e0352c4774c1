"""Tensors' bytes, straight from the memory map."""

import mmap
from pathlib import Path

import numpy as np

from jinfer.errors import ModelError
from jinfer.weights.header import Tensor


class MappedFiles:
    """Maps each file once. A map lives for as long as any view of it."""

    def __init__(self) -> None:
        self._maps: dict[Path, mmap.mmap] = {}

    def view(self, tensor: Tensor, start: int, size: int) -> np.ndarray:
        """`size` read-only bytes of the tensor's file, from `start` bytes into the tensor on."""
        if tensor.path not in self._maps:
            try:
                with tensor.path.open("rb") as file:
                    self._maps[tensor.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise ModelError(f"{tensor.path}: {error.strerror}") from None
        return np.frombuffer(self._maps[tensor.path], np.uint8, size, tensor.offset + start)

    def release(self) -> None:
        """Lets go of the pages read so far, so that what was copied is not resident twice. Views stay valid."""
        for file in self._maps.values():
            file.madvise(mmap.MADV_DONTNEED)
