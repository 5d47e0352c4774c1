"""The disk cache, which moves pages and snapshots between the prefix cache and a directory, an entry at a time."""

import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from jinfer.errors import BusyError, RequestError
from jinfer.kv_cache.disk.directory import CacheDirectory
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS, RowKey
from jinfer.kv_cache.disk.index import DiskIndex, MatchedRow
from jinfer.kv_cache.disk.save_plan import PendingEntry, plan_save
from jinfer.kv_cache.disk.tasks import DiskCoroutine, Result, await_future
from jinfer.kv_cache.prefix_cache import Page, PrefixCache, PrefixMatch

log = logging.getLogger(__name__)

ENTRY_BYTES = 64 << 20
_MIN_ENTRIES = 16  # a budget holds at least so many, since entries are evicted whole


class RowCodec(Protocol):
    """Turns a storage's rows into `size` bytes each, and back."""

    size: int

    def pack(self, row: Any, into: np.ndarray) -> None: ...

    def unpack(self, data: np.ndarray) -> Any: ...


class SaveResult(NamedTuple):
    tokens: int
    bytes: int


class DiskCache:
    """Saves and restores a prefix cache. It keeps no reference to one, so it outlasts a sleep.

    Only the engine's thread may call it. `codecs` has one for PAGES, and with recurrent state one for SNAPSHOTS.
    """

    def __init__(self, directory: CacheDirectory, page_tokens: int, codecs: Mapping[str, RowCodec]) -> None:
        self.directory = directory
        self.is_open = True
        self.entry_bytes: float = ENTRY_BYTES
        if directory.budget:
            self.entry_bytes = min(ENTRY_BYTES, directory.budget / _MIN_ENTRIES)
        self._page_tokens = page_tokens
        self._codecs = codecs
        self._index = DiskIndex(directory.fingerprint, directory.entries())
        self._worker = ThreadPoolExecutor(1, "jinfer-disk")  # from here on, only it uses the directory
        self._is_verified = False  # whether the index has only entries that the content hash allows

    def give_version_1_to(self, owner: str) -> None:
        """Names the owner of what was saved before there were owners. Any thread may call it, before any request."""
        self.directory.named_saves.version_1_owner = owner
        self._index = DiskIndex(self.directory.fingerprint, self._index.entries, owner)

    def has_longer_prefix(self, cache: PrefixCache, tokens: Sequence[int], match: PrefixMatch) -> bool:
        """Whether the disk adds at least a page of tokens to the match. Less is not worth reading an entry."""
        least = match.length + self._page_tokens
        if len(tokens) < least or (cache.snapshots and not cache.snapshots.available):
            return False
        return _length(self._match_prefix(tokens)) >= least

    def save_all(self, cache: PrefixCache) -> DiskCoroutine[int]:
        """Saves the most recently used pages first, while the budget lasts. Returns the bytes written."""
        written = 0
        try:
            if self.directory.budget:
                written = yield from self._save(cache, cache.evictable_pages(), is_named=False)
        except OSError:
            yield from self._in_worker(self.directory.trim)  # so that lowering the budget frees a full disk
            raise
        yield from self._in_worker(self.directory.trim)
        yield from self.refresh()
        return written

    def save_as(self, name: str, owner: str, cache: PrefixCache | None, tokens: list[int]) -> DiskCoroutine[SaveResult]:
        """Makes a named save of the longest prefix of `tokens` that the prefix cache or the disk has."""
        yield from self._in_worker(self.directory.named_saves.check_writable, name, owner)
        yield from self._verify()
        written = 0
        if cache:
            match = cache.match_prefix(tokens)
            pages = [*match.pages, match.partial_page] if match.partial_page else match.pages
            written = yield from self._save(cache, pages, is_named=True)
        yield from self.refresh()
        stored = self._match_prefix(tokens)
        if tokens and not stored:
            raise RequestError("the slot's conversation has left the cache, so there is nothing to save")
        prefix = tokens[: _length(stored)]
        written += yield from self._in_worker(self.directory.write_named_save, name, owner, prefix, _names(stored))
        yield from self._in_worker(self.directory.trim)  # what the name pinned before now counts towards the budget
        yield from self.refresh()
        return SaveResult(len(prefix), written)

    def restore(self, cache: PrefixCache, tokens: Sequence[int]) -> DiskCoroutine[int]:
        """Loads the longest stored prefix of `tokens` into the cache, as far as it has room. Returns the bytes read.

        It pins no page while it is suspended, so the cache may be used in any way meanwhile.
        """
        read = 0
        while True:
            stored = self._match_prefix(tokens)
            match = cache.match_prefix(tokens)
            if _length(stored) <= match.length:
                return read
            if not self._is_verified and not all(row.entry.is_version_1 for row in stored):
                yield from self._verify()
                continue
            self._submit(self.directory.touch, _last_used_times(_names(stored)))
            wanted = [row for row in stored if row.entry.kind == PAGES and row.end > match.shared]
            if SNAPSHOTS in self._codecs:
                wanted.append(stored[-1])
            runs = [list(run) for _, run in itertools.groupby(wanted, lambda row: row.entry)]
            reading = self._start_reading(runs[0])
            for run, next_run in itertools.zip_longest(runs, runs[1:]):
                rows = yield from await_future(reading)
                if rows is None:
                    break
                if next_run:
                    reading = self._start_reading(next_run)
                read += rows.nbytes
                is_loaded = self._load(cache, tokens, run, rows)
                if not is_loaded or not next_run:
                    return read
            yield from self.refresh()  # an entry could not be read, so try again without it

    def restore_from(
        self, name: str, owner: str, cache: PrefixCache, context: int
    ) -> DiskCoroutine[tuple[list[int], int]]:
        """Loads a named save into the cache. Returns its tokens, and the bytes read."""
        yield from self._verify()
        tokens = yield from self._in_worker(self.directory.named_saves.read_tokens, name, owner)
        if len(tokens) > context:
            raise RequestError(
                f"{name!r} has {len(tokens)} tokens, and the context only {context}; raise ctx_size (-c)"
            )
        if tokens and cache.snapshots and not cache.snapshots.available:
            raise RequestError(f"{name!r} needs a snapshot of recurrent state, and there is no room for any")
        yield from self.refresh()
        read = yield from self.restore(cache, tokens)
        if cache.match_prefix(tokens).length == len(tokens):
            return tokens, read
        if _length(self._match_prefix(tokens)) < len(tokens):
            raise RequestError(f"{name!r} cannot be restored: some of its entries are damaged or missing")
        raise BusyError(f"running requests leave no room for {name!r}; try again later")

    def refresh(self) -> DiskCoroutine[None]:
        """Brings the index up to date with the directory."""
        yield from self._in_worker(self._rebuild_index)

    def close(self) -> None:
        """Stops the worker. An entry that is being written is finished in the background."""
        self.is_open = False
        self._worker.shutdown(wait=False)

    def _verify(self) -> DiskCoroutine[None]:
        """Waits for the hash of the model's files, and drops the entries that were saved with other weights."""
        if not self._is_verified:
            yield from await_future(self.directory.content_hash)
            yield from self.refresh()
            self._is_verified = True

    def _save(self, cache: PrefixCache, pages: list[Page], is_named: bool) -> DiskCoroutine[int]:
        """Writes what the disk lacks of these pages. Each entry is packed while the one before it is written."""
        if pages:
            yield from self._verify()
        yield from self.refresh()
        max_rows = {kind: max(1, int(self.entry_bytes // max(1, codec.size))) for kind, codec in self._codecs.items()}
        entries = plan_save(cache, (page for page in pages if not page.is_dropped), self._index, max_rows)
        times = _last_used_times(entries)
        self._submit(self.directory.touch, {name: used for name, used in times.items() if isinstance(name, str)})
        saved: set[str] = set()  # the entries so far, which a later one must not evict
        writing: Future[str | None] | None = None
        writing_bytes = 0
        written = 0
        for entry in [*entries, None]:  # the last round only waits for the last write
            if isinstance(entry, str):
                saved.add(entry)
                continue
            keys, rows = self._pack(entry) if entry else ([], np.zeros(0))
            if writing:
                name = yield from await_future(writing)
                if name is None:
                    log.info("the conversations that were used longest ago do not fit --slot-save-size")
                    break
                saved.add(name)
                written += writing_bytes
                writing = None
            if entry and keys:
                protected = None if is_named else saved.copy()
                writing = self._submit(self.directory.write, entry.kind, keys, rows, times[entry], protected)
                writing_bytes = rows.nbytes
        return written

    def _pack(self, entry: PendingEntry) -> tuple[list[RowKey], np.ndarray]:
        """Returns the keys and the bytes of those of an entry's items that are still cached."""
        items = {key: item for key, item in entry.items.items() if not item.is_dropped}
        codec = self._codecs[entry.kind]
        rows = np.empty((len(items), codec.size), np.uint8)
        for item, row in zip(items.values(), rows, strict=True):
            codec.pack(item.read(), into=row)
        return list(items), rows

    def _start_reading(self, run: list[MatchedRow]) -> Future[np.ndarray | None]:
        entry = run[0].entry
        return self._submit(self.directory.read, entry, self._codecs[entry.kind].size)

    def _load(self, cache: PrefixCache, tokens: Sequence[int], run: list[MatchedRow], rows: np.ndarray) -> bool:
        """Loads a run of one entry's rows into the cache, and returns whether that was possible."""
        kind = run[0].entry.kind
        prefix = tokens[: run[-1].end]
        unpacked = [self._codecs[kind].unpack(rows[row.number]) for row in run]
        if kind == PAGES:
            return cache.load_pages(prefix, unpacked)
        return cache.load_snapshot(prefix, *unpacked)

    def _match_prefix(self, tokens: Sequence[int]) -> list[MatchedRow]:
        return self._index.match_prefix(tokens, self._page_tokens, is_recurrent=SNAPSHOTS in self._codecs)

    def _rebuild_index(self) -> None:
        entries = self.directory.entries()
        if entries != self._index.entries:
            self._index = DiskIndex(self.directory.fingerprint, entries, self.directory.named_saves.version_1_owner)

    def _submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        try:
            return self._worker.submit(function, *arguments)
        except RuntimeError:
            raise OSError("the program is ending") from None

    def _in_worker(self, function: Callable[..., Result], *arguments: Any) -> DiskCoroutine[Result]:
        return await_future(self._submit(function, *arguments))


def _length(rows: list[MatchedRow]) -> int:
    return rows[-1].end if rows else 0


def _names(rows: list[MatchedRow]) -> list[str]:
    return [entry.path.name for entry in dict.fromkeys(row.entry for row in rows)]


def _last_used_times(entries: Sequence[Result]) -> dict[Result, int]:
    """Dates entries to now, each a little older than the one before, so that a conversation is evicted from its end."""
    now = time.time_ns()
    return {entry: now - 1000 * rank for rank, entry in enumerate(entries)}
