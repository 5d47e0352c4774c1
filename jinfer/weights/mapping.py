"""Gives access to tensors' bytes, through a memory map or by reading them into memory."""

import ctypes
import logging
import mmap
import os
import weakref
from pathlib import Path
from typing import ClassVar

import numpy as np

from jinfer.errors import ModelError
from jinfer.weights.file_watcher import watched_map
from jinfer.weights.header import Tensor

log = logging.getLogger(__name__)


class MappedFiles:
    """Maps each file once. A map lives for as long as any view of it. `mode` is a value of --load-mode."""

    def __init__(self, mode: str = "mmap") -> None:
        self._maps: dict[Path, mmap.mmap] = {}
        self._mode = mode
        self._locks = "mlock" in mode

    def view(self, tensor: Tensor, start: int, size: int) -> np.ndarray:
        """Returns `size` bytes of the tensor's file, from `start` bytes into the tensor. Do not write to them."""
        load = self._map if "mmap" in self._mode else self._read
        try:
            data = load(tensor.path, tensor.offset + start, size)
        except OSError as error:
            direct = " (with --load-mode dio)" if self._mode == "dio" else ""
            raise ModelError(f"{tensor.path}: {error.strerror}{direct}") from None
        if self._locks:
            self._lock(data)
        return data

    def allocate(self, size: int) -> np.ndarray:
        """Returns page-aligned memory for a copy of weights. It is locked as a view would be."""
        data = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
        if self._locks:
            self._lock(data)
        return data

    def release(self) -> None:
        """Releases the pages read so far, so that what was copied is not resident twice. Views stay valid."""
        if self._mode == "mmap":
            for file in self._maps.values():
                file.madvise(mmap.MADV_DONTNEED)

    def _map(self, path: Path, start: int, size: int) -> np.ndarray:
        if path not in self._maps:
            self._maps[path], _ = watched_map(path)
        return np.frombuffer(self._maps[path], np.uint8, size, start)

    def _read(self, path: Path, start: int, size: int) -> np.ndarray:
        """Reads whole pages, as direct I/O needs. That also keeps the alignment that a map would have."""
        lead = start % mmap.PAGESIZE
        padded_size = lead + size + -(lead + size) % mmap.PAGESIZE
        pages = memoryview(mmap.mmap(-1, padded_size, flags=mmap.MAP_PRIVATE))
        flags = os.O_RDONLY
        if self._mode == "dio":
            flags |= getattr(os, "O_DIRECT", 0)
        file = os.open(path, flags)
        done = 0
        try:
            while done < lead + size:
                count = os.preadv(file, [pages[done:]], start - lead + done)
                if not count:
                    raise ModelError(f"{path}: the file was cut while it was being read")
                done += count
        finally:
            os.close(file)
        return np.frombuffer(pages, np.uint8, size, lead)

    def _lock(self, data: np.ndarray) -> None:
        if ctypes.CDLL(None, use_errno=True).mlock(ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.nbytes)):
            cause = os.strerror(ctypes.get_errno())
            self._locks = False
            log.warning("the weights cannot all be locked in memory (%s); raise `ulimit -l` or LimitMEMLOCK", cause)


class MappedRows:
    """A table that is too large to load. It stays in its file in every load mode, and only rows in use are read.

    A program that calls back for rows keeps its map. Maps of the same bytes are equal, so it still serves after a wake.
    """

    _all: ClassVar[weakref.WeakValueDictionary[int, "MappedRows"]] = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor) -> None:
        self.format = tensor.format
        self.row_bytes = tensor.format.size(tensor.shape[-1])
        self.lead = tensor.offset % mmap.ALLOCATIONGRANULARITY
        try:
            self._map, signature = watched_map(tensor.path, self.lead + tensor.nbytes, tensor.offset - self.lead)
        except OSError as error:
            raise ModelError(f"{tensor.path}: {error.strerror}") from None
        self._map.madvise(mmap.MADV_RANDOM)  # or the system would read far ahead of each row
        self.data = np.frombuffer(self._map, np.uint8)  # from `lead` bytes before the table on
        self._key = tensor, signature
        self._all[id(self)] = self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MappedRows) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @classmethod
    def release_all(cls) -> None:
        """Releases the pages read so far."""
        for rows in list(cls._all.values()):
            rows._map.madvise(mmap.MADV_DONTNEED)

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Reads rows: int64 [...] -> uint8 [..., row_bytes]. All are prefetched, so the disk reads many at once."""
        for start in (self.lead + ids.ravel() * self.row_bytes).tolist():
            in_page = start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_WILLNEED, start - in_page, in_page + self.row_bytes)
        return np.asarray(self.data[self.lead :].reshape(-1, self.row_bytes)[ids])
