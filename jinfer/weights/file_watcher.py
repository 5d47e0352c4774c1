"""Detects that a model's files have changed since their headers were read."""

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


class FileSignature(NamedTuple):
    """Identifies a file and its content. It leaves out the ctime, which a rename, a link or a chmod also moves."""

    inode: int
    size: int
    mtime_ns: int
    sample_hash: bytes  # it tells apart a copy that has kept the size and the modification time


def read_signature(descriptor: int) -> FileSignature:
    status = os.fstat(descriptor)
    digest = hashlib.sha256()
    for index in range(_SAMPLES):
        start = max(0, status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
        digest.update(os.pread(descriptor, _SAMPLE_BYTES, start))
    return FileSignature(status.st_ino, status.st_size, status.st_mtime_ns, digest.digest())


class FileWatcher:
    """Takes the signatures of a model's files before its weights are read, and later checks the files against them."""

    def __init__(self, headers: Iterable[Header]) -> None:
        paths = dict.fromkeys(tensor.path for header in headers for tensor in header.tensors.values())
        self.signatures = {path: _signature_at(path) for path in paths}

    def check(self) -> None:
        """Raises unless the paths still lead to the same files, as they must for loading the weights."""
        for path, signature in self.signatures.items():
            if _signature_at(path) != signature:
                raise ModelError(f"{path}: the file has changed since it was loaded; put it back, or restart jinfer")

    def check_mapped(self) -> None:
        """Raises if a file has been written to while weights are used in place from it. It is quick enough for a step.

        A file that was deleted or replaced by a rename passes, since its map keeps the old content.
        """
        with _lock:
            files = list(_mapped.values())
        for file in files:
            if self.signatures.get(file.path) == file.signature and file.has_changed():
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
        self.signature = read_signature(self._descriptor)

    def has_changed(self) -> bool:
        try:
            status = self._read_status()
            if status != self._status and read_signature(self._descriptor) != self.signature:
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


def watched_map(path: Path, size: int = 0, offset: int = 0) -> tuple[mmap.mmap, FileSignature]:
    """Maps a file, or a part of it, for reading. `FileWatcher.check_mapped` watches the file while the map lives."""
    with path.open("rb") as opened:
        file = _MappedFile(path, opened.fileno())
        mapped = mmap.mmap(opened.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
    with _lock:
        _mapped[mapped] = file
    return mapped, file.signature


def _signature_at(path: Path) -> FileSignature:
    try:
        with path.open("rb") as file:
            return read_signature(file.fileno())
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
