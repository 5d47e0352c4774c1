"""The directory of the disk cache, which several processes may share.

An entry appears and disappears by a rename, so readers need no lock. Writers hold one, so whatever is half written when
a writer gets the lock was left by a process that has died.
"""

import contextlib
import fcntl
import logging
import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from jinfer.kv_cache.disk.entries import INDEX, Entry, RowKey, remove_entry, write_entry
from jinfer.kv_cache.disk.named_saves import NamedSaves
from jinfer.kv_cache.disk.records import READABLE_VERSIONS, CorruptionError, fsync, read_record

log = logging.getLogger(__name__)

ENTRIES_DIRECTORY = "jinfer-cache"
_OTHER_MODEL = "with another model or other options"
_ENTRY = re.compile("entry-[0-9a-f]{32}")
_UNFINISHED = re.compile("unfinished-[0-9a-f]{32}")


class CacheDirectory:
    """Lists, reads, writes and evicts entries, which go by their directories' names. The `budget` is in bytes.

    One thread at a time may use it. What the system refuses raises an OSError.
    The `content_hash` of the model's files must have arrived before anything is written.
    """

    def __init__(self, path: Path, fingerprint: str, content_hash: Future[str], budget: float) -> None:
        self.content_hash = content_hash
        self.path = path.absolute()
        self.fingerprint = fingerprint
        self.budget = budget
        self.named_saves = NamedSaves(self.path, fingerprint, content_hash)
        self._cache = self.path / ENTRIES_DIRECTORY
        self._entries: dict[str, Entry | None] = {}  # None for those that are skipped
        self._sizes: dict[str, int] = {}
        make_directory(self.path)

    def entries(self) -> list[Entry]:
        """Returns the entries that this model can use, going by their indexes and, once it is known, its hash."""
        stale: list[str] = []  # a reason for each entry that is newly skipped
        names = self._names(_ENTRY)
        self._entries = {
            name: self._entries[name] if name in self._entries else self._open(name, stale) for name in names
        }
        if self.content_hash.done() and not self.content_hash.exception():
            for name, entry in self._entries.items():
                if entry and entry.content_hash not in (None, self.content_hash.result()):
                    self._entries[name] = None
                    stale.append(_OTHER_MODEL)
        for reason in sorted(set(stale)):
            log.warning("%s: skipping %d entries that were saved %s", self._cache, stale.count(reason), reason)
        return [entry for entry in self._entries.values() if entry]

    def read(self, entry: Entry, row_bytes: int) -> np.ndarray | None:
        """Returns an entry's rows. An entry that cannot be read gives None, and is skipped from now on."""
        try:
            return entry.read(row_bytes)
        except (CorruptionError, OSError) as error:
            self._skip(entry.path, error)
            return None

    def write(
        self, kind: str, keys: Sequence[RowKey], rows: np.ndarray, last_used: int, protected: Collection[str] | None
    ) -> str | None:
        """Writes an entry and returns its name, or None if it does not fit the budget beside the `protected` entries.

        If those are None, the budget does not apply. Eviction comes last, so a failed write costs no other entry.
        """
        name = f"entry-{secrets.token_hex(16)}"
        model = {"fingerprint": self.fingerprint, "content_hash": self.content_hash.result()}
        with self._write_lock() as unfinished:
            write_entry(unfinished, model, kind, keys, rows)
            os.utime(unfinished, ns=(last_used, last_used))
            if protected is not None:
                sizes = self._unpinned_sizes()
                if _size_of(unfinished) + sum(sizes.get(other, 0) for other in protected) > self.budget:
                    return None
            unfinished.rename(self._cache / name)
            fsync(self._cache)
            if protected is not None:
                self._evict({*protected, name})
        return name

    def touch(self, times: Mapping[str, int]) -> None:
        """Records when entries were last used, in nanoseconds."""
        for name, last_used in times.items():
            with contextlib.suppress(OSError):  # it is gone, or the disk is read-only
                os.utime(self._cache / name, ns=(last_used, last_used))

    def trim(self) -> None:
        """Evicts the least recently used entries until the rest fit the budget."""
        with self._write_lock():
            self._evict(())

    def write_named_save(self, name: str, owner: str, tokens: list[int], entries: list[str]) -> int:
        """Writes a named save, and returns its size."""
        with self._write_lock() as unfinished:
            if not set(entries) <= set(self._names(_ENTRY)):
                raise OSError("another process has just evicted a part of it")
            return self.named_saves.write(name, owner, tokens, entries, unfinished)

    def _open(self, name: str, stale: list[str]) -> Entry | None:
        path = self._cache / name
        try:
            index = read_record(path / INDEX)
            if index["version"] not in READABLE_VERSIONS:
                stale.append(f"in version {index['version']} of the format")
            elif index.get("fingerprint") != self.fingerprint:
                stale.append(_OTHER_MODEL)
            else:
                return Entry.from_index(path, index)
        except (CorruptionError, OSError) as error:
            self._skip(path, error)
        return None

    def _skip(self, path: Path, error: Exception) -> None:
        """Skips an entry from now on, and removes it if it is damaged. One that cannot be read may still be whole."""
        self._entries[path.name] = None
        if os.path.lexists(path):  # or else it has merely been evicted
            is_damaged = isinstance(error, CorruptionError | FileNotFoundError)
            log.warning("skipping %s, which %s: %s", path, "is damaged" if is_damaged else "cannot be read", error)
            if is_damaged:
                with contextlib.suppress(OSError):
                    self._remove(path.name)

    def _unpinned_sizes(self) -> dict[str, int]:
        """Returns the sizes of the entries that count towards the budget."""
        self._sizes = {name: self._sizes.get(name) or _size_of(self._cache / name) for name in self._names(_ENTRY)}
        pinned = self.named_saves.pinned_entries()
        return {name: size for name, size in self._sizes.items() if name not in pinned}

    def _evict(self, protected: Collection[str]) -> None:
        sizes = self._unpinned_sizes()
        total = sum(sizes.values())
        if total <= self.budget:
            return
        times = {}
        for name in sizes.keys() - protected:
            with contextlib.suppress(FileNotFoundError):
                times[name] = (self._cache / name).stat().st_mtime_ns
        for name in sorted(times, key=times.__getitem__):
            if total > self.budget:
                self._remove(name)
                total -= sizes[name]

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            renamed = (self._cache / name).rename(self._temporary_path())
            remove_entry(renamed)

    @contextlib.contextmanager
    def _write_lock(self) -> Iterator[Path]:
        """Holds the lock, and yields a temporary path to write to. What is left there is removed."""
        make_directory(self.path)
        descriptor = os.open(self._cache, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._remove_unfinished()
            try:
                yield self._temporary_path()
            finally:
                self._remove_unfinished()
        finally:
            os.close(descriptor)

    def _remove_unfinished(self) -> None:
        for name in self._names(_UNFINISHED):
            remove_entry(self._cache / name)
        for name in self._names(_UNFINISHED, directories=False):
            (self._cache / name).unlink()

    def _names(self, pattern: re.Pattern[str], directories: bool = True) -> list[str]:
        """Lists the directories, or else the files, whose names match. Symbolic links are left out."""
        try:
            found = [file for file in os.scandir(self._cache) if pattern.fullmatch(file.name) and not file.is_symlink()]
        except FileNotFoundError:
            return []
        return sorted(file.name for file in found if file.is_dir() == directories)

    def _temporary_path(self) -> Path:
        return self._cache / f"unfinished-{secrets.token_hex(16)}"


def make_directory(path: Path) -> None:
    """Creates the cache's directories. An existing `path` keeps its mode, since all that is put in it is private."""
    cache = path / ENTRIES_DIRECTORY
    for directory in (*reversed(cache.parents), cache):
        if not directory.is_dir():
            directory.mkdir(0o700, exist_ok=True)
            fsync(directory.parent)
    status = cache.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{cache} belongs to another user")
    if status.st_mode & 0o077:
        cache.chmod(0o700)


def _size_of(directory: Path) -> int:
    try:
        return sum(path.lstat().st_size for path in directory.rglob("*") if not path.is_dir())
    except FileNotFoundError:  # a reader has found it damaged
        return 0
