"""The folder of saved conversations, which several processes may share.

An entry appears and disappears by a rename, so readers need no lock. Writers take turns, and so whatever is half
written when one gets its turn was left by a process that has died.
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

from jinfer.kv_cache.disk.entries import INDEX, Entry, Key, remove_entry, write_entry
from jinfer.kv_cache.disk.named import NamedSaves
from jinfer.kv_cache.disk.records import READABLE_VERSIONS, DamageError, read_record, sync

log = logging.getLogger(__name__)

CACHE = "jinfer-cache"
_OTHER_MODEL = "with another model or other options"
_ENTRY, _UNFINISHED = re.compile("entry-[0-9a-f]{32}"), re.compile("unfinished-[0-9a-f]{32}")


class Folder:
    """One thread at a time may use it. Entries go by their folders' names. What the system refuses is an OSError.

    The `content_hash` of the model's files must have arrived before anything is written.
    """

    def __init__(self, path: Path, fingerprint: str, content_hash: Future[str], budget: float) -> None:
        self.content_hash = content_hash
        self.path, self.fingerprint, self.budget = path.absolute(), fingerprint, budget
        self.named, self._cache = NamedSaves(self.path, fingerprint, content_hash), self.path / CACHE
        self._entries: dict[str, Entry | None] = {}  # None for those that are skipped
        self._sizes: dict[str, int] = {}
        make_folder(self.path)

    def entries(self) -> list[Entry]:
        """Those that this model can use, as far as their indexes tell, and the content hash once it is known."""
        stale: list[str] = []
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
        """An entry that cannot be read is skipped from now on."""
        try:
            return entry.read(row_bytes)
        except (DamageError, OSError) as error:
            self._skip(entry.path, error)
            return None

    def write(
        self, kind: str, keys: Sequence[Key], rows: np.ndarray, used: int, spared: Collection[str] | None
    ) -> str | None:
        """A new entry, unless the budget has no room for it beside the `spared`. If those are None, there is no budget.

        Room is made afterwards, so a write that fails has cost nothing that was there.
        """
        name = f"entry-{secrets.token_hex(16)}"
        model = {"fingerprint": self.fingerprint, "content_hash": self.content_hash.result()}
        with self._turn() as unfinished:
            write_entry(unfinished, model, kind, keys, rows)
            os.utime(unfinished, ns=(used, used))
            if spared is not None:
                counted = self._counted()
                if _size_of(unfinished) + sum(counted.get(other, 0) for other in spared) > self.budget:
                    return None
            unfinished.rename(self._cache / name)
            sync(self._cache)
            if spared is not None:
                self._evict({*spared, name})
        return name

    def touch(self, times: Mapping[str, int]) -> None:
        """Records when entries were last used, in nanoseconds."""
        for name, used in times.items():
            with contextlib.suppress(OSError):  # it is gone, or the disk is read-only
                os.utime(self._cache / name, ns=(used, used))

    def trim(self) -> None:
        with self._turn():
            self._evict(())

    def pin(self, name: str, owner: str, tokens: list[int], entries: list[str]) -> int:
        """Writes a named save, and gives its size."""
        with self._turn() as unfinished:
            if not set(entries) <= set(self._names(_ENTRY)):
                raise OSError("another process has just evicted a part of it")
            return self.named.write(name, owner, tokens, entries, unfinished)

    def _open(self, name: str, stale: list[str]) -> Entry | None:
        path = self._cache / name
        try:
            index = read_record(path / INDEX)
            if index["version"] not in READABLE_VERSIONS:
                stale.append(f"in version {index['version']} of the format")
            elif index.get("fingerprint") != self.fingerprint:
                stale.append(_OTHER_MODEL)
            else:
                return Entry.described(path, index)
        except (DamageError, OSError) as error:
            self._skip(path, error)
        return None

    def _skip(self, path: Path, error: Exception) -> None:
        """A damaged entry is removed. One that the system fails to read may be whole, and is not."""
        self._entries[path.name] = None
        if os.path.lexists(path):  # or else it has merely been evicted
            is_damaged = isinstance(error, DamageError | FileNotFoundError)
            log.warning("skipping %s, which %s: %s", path, "is damaged" if is_damaged else "cannot be read", error)
            if is_damaged:
                with contextlib.suppress(OSError):
                    self._remove(path.name)

    def _counted(self) -> dict[str, int]:
        """The sizes of the entries that count towards the budget."""
        self._sizes = {name: self._sizes.get(name) or _size_of(self._cache / name) for name in self._names(_ENTRY)}
        pinned = self.named.pinned()
        return {name: size for name, size in self._sizes.items() if name not in pinned}

    def _evict(self, spared: Collection[str]) -> None:
        counted, times = self._counted(), {}
        if (total := sum(counted.values())) <= self.budget:
            return
        for name in counted.keys() - spared:
            with contextlib.suppress(FileNotFoundError):
                times[name] = (self._cache / name).stat().st_mtime_ns
        for name in sorted(times, key=times.__getitem__):
            if total > self.budget:
                self._remove(name)
                total -= counted[name]

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            remove_entry((self._cache / name).rename(self._unfinished()))

    @contextlib.contextmanager
    def _turn(self) -> Iterator[Path]:
        """Holds the lock, and gives a path to write to. What is left there is removed."""
        make_folder(self.path)
        descriptor = os.open(self._cache, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._sweep()
            try:
                yield self._unfinished()
            finally:
                self._sweep()
        finally:
            os.close(descriptor)

    def _sweep(self) -> None:
        for name in self._names(_UNFINISHED):
            remove_entry(self._cache / name)
        for name in self._names(_UNFINISHED, folders=False):
            (self._cache / name).unlink()

    def _names(self, pattern: re.Pattern[str], folders: bool = True) -> list[str]:
        """Links are none of ours."""
        try:
            found = [file for file in os.scandir(self._cache) if pattern.fullmatch(file.name) and not file.is_symlink()]
        except FileNotFoundError:
            return []
        return sorted(file.name for file in found if file.is_dir() == folders)

    def _unfinished(self) -> Path:
        return self._cache / f"unfinished-{secrets.token_hex(16)}"


def make_folder(path: Path) -> None:
    """The mode of a `path` that exists is its owner's business, since all that is inside is private."""
    cache = path / CACHE
    for folder in (*reversed(cache.parents), cache):
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)
            sync(folder.parent)
    if (status := cache.stat()).st_uid != os.geteuid():
        raise PermissionError(f"{cache} belongs to another user")
    if status.st_mode & 0o077:
        cache.chmod(0o700)


def _size_of(folder: Path) -> int:
    try:
        return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
    except FileNotFoundError:  # a reader has found it damaged
        return 0
