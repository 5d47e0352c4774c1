"""An entry is a folder that never changes: an Orbax checkpoint of some pages or of some snapshots, and their index."""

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
from jinfer.kv_cache.disk.records import DamageError, list_of, open_plain, sync, write_record
from jinfer.kv_cache.prefix import Tokens

PAGES, SNAPSHOTS = "pages", "snapshots"
INDEX, _CHECKPOINT = "index", "checkpoint"


class Key(NamedTuple):
    """A page holds these tokens, and a snapshot is the state after them. They follow the whole pages of `start`."""

    start: str  # the fingerprint, or the `end` of the page before
    tokens: Tokens

    @property
    def end(self) -> str:
        return hashlib.sha256(f"{self.start} {','.join(map(str, self.tokens))}".encode()).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Entry:
    path: Path
    kind: str
    keys: list[Key]  # one for each row
    checksums: dict[str, Any]  # of the checkpoint's files
    content_hash: str | None  # of the model's files; version 1 has none

    @classmethod
    def described(cls, path: Path, index: dict[str, Any]) -> "Entry":
        starts, tokens = list_of(str, index.get("starts")), list_of(list, index.get("tokens"))
        kind, checksums = index.get("kind"), index.get("checksums")
        if kind not in (PAGES, SNAPSHOTS) or len(starts) != len(tokens) or not isinstance(checksums, dict):
            raise DamageError("its index contradicts itself")
        if not all(start.isascii() for start in starts):
            raise DamageError("its index has a start that is no hash")
        keys = [Key(start, tuple(list_of(int, own))) for start, own in zip(starts, tokens, strict=True)]
        if index["version"] == 1:
            return cls(path, kind, keys, checksums, None)
        if not isinstance(content_hash := index.get("content_hash"), str):
            raise DamageError("its index has no hash of the model's files")
        return cls(path, kind, keys, checksums, content_hash)

    @property
    def is_version_1(self) -> bool:
        return self.content_hash is None

    @functools.cached_property
    def ends(self) -> list[str]:
        return [key.end for key in self.keys]

    def read(self, row_bytes: int) -> np.ndarray:
        """uint8 [rows, row_bytes]. Orbax sees only files that are whole, since it trusts the sizes in them."""
        found = _checksums(self.path / _CHECKPOINT)
        for name, checksum in self.checksums.items():
            if found.get(name) != checksum:
                raise DamageError(f"{name!r:.80} {'has a wrong checksum' if name in found else 'is missing'}")
        rows = read_rows(self.path / _CHECKPOINT)
        if rows.dtype != np.uint8 or rows.shape != (len(self.keys), row_bytes):
            raise DamageError("its rows have the wrong shape")
        return rows


def write_entry(path: Path, model: dict[str, str], kind: str, keys: Sequence[Key], rows: np.ndarray) -> None:
    """Makes the folder, whose mode keeps others from whatever Orbax makes inside it. `model` goes into its index."""
    path.mkdir(0o700)
    write_rows(path / _CHECKPOINT, rows)
    for part in path.rglob("*"):
        part.chmod(0o700 if part.is_dir() else 0o600)
        sync(part)
    starts, tokens = zip(*keys, strict=True)
    fields = {**model, "kind": kind, "checksums": _checksums(path / _CHECKPOINT)}
    write_record(path / INDEX, fields | {"starts": starts, "tokens": tokens})
    sync(path)


def remove_entry(path: Path) -> None:
    """Also one that is half written. The folder stays if somebody has put something else into it."""
    for checkpoint in path.glob(f"{_CHECKPOINT}*"):
        if checkpoint.name.partition(".orbax")[0] == _CHECKPOINT:
            shutil.rmtree(checkpoint, ignore_errors=True)
    with contextlib.suppress(OSError):
        (path / INDEX).unlink(missing_ok=True)
        path.rmdir()


def _checksums(folder: Path) -> dict[str, int]:
    found, buffer = {}, memoryview(bytearray(1 << 20))
    for path in sorted(path for path in folder.rglob("*") if not path.is_dir()):
        with open_plain(path) as file:
            checksum = 0
            while count := file.readinto(buffer):
                checksum = zlib.crc32(buffer[:count], checksum)
        found[path.relative_to(folder).as_posix()] = checksum
    return found
