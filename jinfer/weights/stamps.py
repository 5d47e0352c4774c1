"""Tells whether a model's files are still those whose headers were read."""

import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jinfer.errors import ModelError
from jinfer.weights.header import Header

_SAMPLES = 32
_SAMPLE_BYTES = 4096


class Stamp(NamedTuple):
    """Identifies a file and its content. It leaves out the ctime, which a rename, a link or a chmod also moves."""

    inode: int
    size: int
    modified: int
    samples: bytes  # these tell apart a copy that has kept the size and the modification time


def stamp_of(descriptor: int) -> Stamp:
    status = os.fstat(descriptor)
    digest = hashlib.sha256()
    for index in range(_SAMPLES):
        start = max(0, status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
        digest.update(os.pread(descriptor, _SAMPLE_BYTES, start))
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, digest.digest())


class Stamps:
    """The stamps of a model's files, taken before its weights are read."""

    def __init__(self, headers: Iterable[Header]) -> None:
        paths = dict.fromkeys(tensor.path for header in headers for tensor in header.tensors.values())
        self.files = {path: _stamp_at(path) for path in paths}

    def check(self) -> None:
        """Raises unless the paths still lead to the same files, as they must for loading the weights."""
        for path, stamp in self.files.items():
            if _stamp_at(path) != stamp:
                raise ModelError(f"{path}: the file has changed since it was loaded; put it back, or restart jinfer")

    def check_mapped(self) -> None:
        """Raises if a file has been written to while weights are used in place from it. It is quick enough for a step.

        A file that was deleted or replaced by a rename passes, since its map keeps the old content.
        """
        with _lock:
            files = list(_mapped.values())
        for file in files:
            if self.files.get(file.path) == file.stamp and file.has_changed():
                raise ModelError(
                    f"{file.path}: the file has changed while its weights were in use; restart jinfer, and replace "
                    "a running model's file only by renaming another over it"
                )


class _MappedFile:
    """The file behind a memory map, whatever becomes of its path."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # conversations are saved at exit
        self._status = self._read_status()
        self.stamp = stamp_of(self._descriptor)

    def has_changed(self) -> bool:
        try:
            status = self._read_status()
            if status != self._status and stamp_of(self._descriptor) != self.stamp:
                return True
        except OSError:  # as over NFS, once another machine has removed the file
            return True
        self._status = status
        return False

    def _read_status(self) -> tuple[int, int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


_mapped: weakref.WeakKeyDictionary[mmap.mmap, _MappedFile] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def watched_map(path: Path, size: int = 0, offset: int = 0) -> tuple[mmap.mmap, Stamp]:
    """Maps a file, or a part of it, for reading. `Stamps.check_mapped` watches the file while the map lives."""
    with path.open("rb") as opened:
        file = _MappedFile(path, opened.fileno())
        mapped = mmap.mmap(opened.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
    with _lock:
        _mapped[mapped] = file
    return mapped, file.stamp


def _stamp_at(path: Path) -> Stamp:
    try:
        with path.open("rb") as file:
            return stamp_of(file.fileno())
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
