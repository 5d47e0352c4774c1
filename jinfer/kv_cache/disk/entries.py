"""Reads and writes entries. An entry is an immutable directory: an Orbax checkpoint of rows, and their index."""

import contextlib
import functools
import hashlib
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jinfer.kv_cache.disk.checkpoints import read_rows, write_rows
from jinfer.kv_cache.disk.records import CorruptionError, fsync, list_of, open_regular_file, write_record
from jinfer.kv_cache.prefix_cache import Tokens

PAGES = "pages"
SNAPSHOTS = "snapshots"
INDEX = "index"
_CHECKPOINT = "checkpoint"


class RowKey(NamedTuple):
    """Identifies a page by its tokens, or a snapshot by its tail, and by the hash of all the pages before them."""

    parent_hash: str  # the `hash` of the page before, or the model's fingerprint at the root
    tokens: Tokens

    @property
    def hash(self) -> str:
        text = f"{self.parent_hash} {','.join(map(str, self.tokens))}"
        return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Entry:
    """An entry as its index describes it. Its rows are all of one `kind`: PAGES or SNAPSHOTS."""

    path: Path
    kind: str
    keys: list[RowKey]  # one for each row
    checksums: dict[str, Any]  # of the checkpoint's files
    content_hash: str | None  # of the model's files; version 1 has none

    @classmethod
    def from_index(cls, path: Path, index: dict[str, Any]) -> "Entry":
        starts = list_of(str, index.get("starts"))
        tokens = list_of(list, index.get("tokens"))
        kind = index.get("kind")
        checksums = index.get("checksums")
        if kind not in (PAGES, SNAPSHOTS) or len(starts) != len(tokens) or not isinstance(checksums, dict):
            raise CorruptionError("its index contradicts itself")
        if not all(start.isascii() for start in starts):
            raise CorruptionError("its index has a start that is no hash")
        keys = [RowKey(start, tuple(list_of(int, own))) for start, own in zip(starts, tokens, strict=True)]
        if index["version"] == 1:
            return cls(path, kind, keys, checksums, content_hash=None)
        content_hash = index.get("content_hash")
        if not isinstance(content_hash, str):
            raise CorruptionError("its index has no hash of the model's files")
        return cls(path, kind, keys, checksums, content_hash)

    @property
    def is_version_1(self) -> bool:
        return self.content_hash is None

    @functools.cached_property
    def hashes(self) -> list[str]:
        return [key.hash for key in self.keys]

    def read(self, row_bytes: int) -> np.ndarray:
        """Returns uint8 [rows, row_bytes]. The checksums come first, since Orbax trusts the sizes in its files."""
        found = _checksums(self.path / _CHECKPOINT)
        for name, checksum in self.checksums.items():
            if found.get(name) != checksum:
                fault = "has a wrong checksum" if name in found else "is missing"
                raise CorruptionError(f"{name!r:.80} {fault}")
        rows = read_rows(self.path / _CHECKPOINT)
        if rows.dtype != np.uint8 or rows.shape != (len(self.keys), row_bytes):
            raise CorruptionError("its rows have the wrong shape")
        return rows


def write_entry(path: Path, model: dict[str, str], kind: str, keys: Sequence[RowKey], rows: np.ndarray) -> None:
    """Writes an entry, with `model` in its index. The directory's mode keeps others from what Orbax makes in it."""
    path.mkdir(0o700)
    write_rows(path / _CHECKPOINT, rows)
    for part in path.rglob("*"):
        part.chmod(0o700 if part.is_dir() else 0o600)
        fsync(part)
    starts, tokens = zip(*keys, strict=True)
    fields = {**model, "kind": kind, "checksums": _checksums(path / _CHECKPOINT)}
    write_record(path / INDEX, fields | {"starts": starts, "tokens": tokens})
    fsync(path)


def remove_entry(path: Path) -> None:
    """Removes an entry, even a half-written one. The directory stays if somebody has put something else into it."""
    for checkpoint in path.glob(f"{_CHECKPOINT}*"):
        if checkpoint.name.partition(".orbax")[0] == _CHECKPOINT:
            shutil.rmtree(checkpoint, ignore_errors=True)
    with contextlib.suppress(OSError):
        (path / INDEX).unlink(missing_ok=True)
        path.rmdir()


def _checksums(directory: Path) -> dict[str, int]:
    found = {}
    buffer = memoryview(bytearray(1 << 20))
    for path in sorted(path for path in directory.rglob("*") if not path.is_dir()):
        with open_regular_file(path) as file:
            checksum = 0
            while count := file.readinto(buffer):
                checksum = zlib.crc32(buffer[:count], checksum)
        found[path.relative_to(directory).as_posix()] = checksum
    return found
