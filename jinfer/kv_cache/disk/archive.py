"""Moves pages and snapshots between a prefix cache and a folder, an entry at a time."""

import itertools
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from jinfer.errors import BusyError, RequestError
from jinfer.kv_cache.disk.catalogue import Catalogue, Found
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS, Key
from jinfer.kv_cache.disk.folder import Folder
from jinfer.kv_cache.disk.survey import PendingEntry, survey
from jinfer.kv_cache.disk.tasks import Pieces, Result, awaited
from jinfer.kv_cache.prefix import Page, PrefixCache, PrefixMatch

log = logging.getLogger(__name__)

ENTRY_BYTES = 64 << 20
_LEAST_ENTRIES = 16  # in a budget, which evicts whole ones


class RowCodec(Protocol):
    """Turns a storage's rows into bytes, and back."""

    size: int

    def pack(self, row: Any, into: np.ndarray) -> None: ...

    def unpack(self, data: np.ndarray) -> Any: ...


class Amount(NamedTuple):
    tokens: int
    bytes: int


class DiskCache:
    """Only the cache's thread may call it. It keeps no cache, so it outlasts a sleep.

    `packings` has one for PAGES, and with recurrent state one for SNAPSHOTS.
    """

    def __init__(self, folder: Folder, page_tokens: int, packings: Mapping[str, RowCodec]) -> None:
        self.folder, self._page_tokens, self._packings = folder, page_tokens, packings
        self.entry_bytes = min(ENTRY_BYTES, folder.budget / _LEAST_ENTRIES or ENTRY_BYTES)
        self._catalogue = Catalogue(folder.fingerprint, folder.entries())
        self._worker = ThreadPoolExecutor(1, "jinfer-disk")  # from here on, only it uses the folder
        self._is_verified = False  # whether the catalogue has only entries that the content hash allows
        self.is_open = True

    def give_version_1_to(self, heir: str) -> None:
        """Names the owner of what was saved before there were owners. Any thread may call it, before any request."""
        self.folder.named.heir = heir
        self._catalogue = Catalogue(self.folder.fingerprint, self._catalogue.entries, heir)

    def has_more(self, cache: PrefixCache, tokens: Sequence[int], hit: PrefixMatch) -> bool:
        """Whether the disk adds at least a page's worth to the hit. Less is not worth reading an entry."""
        least = hit.length + self._page_tokens
        if len(tokens) < least or (cache.snapshots and not cache.snapshots.available):
            return False
        return _length(self._find(tokens)) >= least

    def save_all(self, cache: PrefixCache) -> Pieces[int]:
        """The most recently used first, while the budget lasts. Gives the bytes written."""
        try:
            written = (yield from self._save(cache, cache.by_recency(), is_named=False)) if self.folder.budget else 0
        except OSError:
            yield from self._await(self.folder.trim)  # so lowering the budget frees a full disk
            raise
        yield from self._await(self.folder.trim)
        yield from self.refresh()
        return written

    def save_as(self, name: str, owner: str, cache: PrefixCache | None, tokens: list[int]) -> Pieces[Amount]:
        """As much of the start of `tokens` as the cache and the disk have."""
        yield from self._await(self.folder.named.check_free, name, owner)
        yield from self._verify()
        hit, written = cache.find(tokens) if cache else PrefixMatch(), 0
        if cache:
            written = yield from self._save(cache, [*hit.pages, *filter(None, [hit.partial])], is_named=True)
        yield from self.refresh()
        found = self._find(tokens)
        if tokens and not found:
            raise RequestError("the slot's conversation has left the cache, so there is nothing to save")
        written += yield from self._await(self.folder.pin, name, owner, tokens[: _length(found)], _names(found))
        yield from self._await(self.folder.trim)  # what the name held before now counts
        yield from self.refresh()
        return Amount(_length(found), written)

    def restore(self, cache: PrefixCache, tokens: Sequence[int]) -> Pieces[int]:
        """Gives the cache the disk's longest start of `tokens`, as far as there is room. Gives the bytes read.

        It holds no page between two pieces, so the cache may be used in any way meanwhile.
        """
        read = 0
        while _length(found := self._find(tokens)) > (hit := cache.find(tokens)).length:
            if not self._is_verified and not all(row.entry.is_version_1 for row in found):
                yield from self._verify()
                continue
            self._submit(self.folder.touch, _times(_names(found)))
            wanted = [row for row in found if row.entry.kind == PAGES and row.end > hit.shared]
            wanted += found[-1:] if SNAPSHOTS in self._packings else []
            runs = [list(run) for _, run in itertools.groupby(wanted, lambda row: row.entry)]
            ahead = self._read(runs[0])
            for run, following in itertools.zip_longest(runs, runs[1:]):
                if (rows := (yield from awaited(ahead))) is None:
                    break
                ahead = self._read(following) if following else ahead
                read += rows.nbytes
                if not self._insert(cache, tokens, run, rows):
                    return read
            else:
                return read
            yield from self.refresh()  # which now lacks that entry
        return read

    def restore_from(self, name: str, owner: str, cache: PrefixCache, context: int) -> Pieces[tuple[list[int], int]]:
        """Gives the conversation's tokens, and the bytes read."""
        yield from self._verify()
        tokens = yield from self._await(self.folder.named.tokens, name, owner)
        if len(tokens) > context:
            raise RequestError(
                f"{name!r} has {len(tokens)} tokens, and the context only {context}; raise ctx_size (-c)"
            )
        if tokens and cache.snapshots and not cache.snapshots.available:
            raise RequestError(f"{name!r} needs a snapshot of recurrent state, and there is no room for any")
        yield from self.refresh()
        read = yield from self.restore(cache, tokens)
        if cache.find(tokens).length == len(tokens):
            return tokens, read
        if _length(self._find(tokens)) < len(tokens):
            raise RequestError(f"{name!r} cannot be restored: some of its entries are damaged or missing")
        raise BusyError(f"running requests leave no room for {name!r}; try again later")

    def refresh(self) -> Pieces[None]:
        """Learns what the folder has now."""
        yield from self._await(self._list)

    def close(self) -> None:
        """An entry that is being written is finished in the background."""
        self.is_open = False
        self._worker.shutdown(wait=False)

    def _verify(self) -> Pieces[None]:
        """Waits for the hash of the model's files, and drops the entries that were saved with other weights."""
        if not self._is_verified:
            yield from awaited(self.folder.content_hash)
            yield from self.refresh()
            self._is_verified = True

    def _save(self, cache: PrefixCache, pages: Iterable[Page], is_named: bool) -> Pieces[int]:
        """One batch is gathered while the one before it is written."""
        pages = list(pages)
        if pages:
            yield from self._verify()
        yield from self.refresh()
        sizes = {kind: max(1, int(self.entry_bytes // max(1, own.size))) for kind, own in self._packings.items()}
        order = survey(cache, (page for page in pages if not page.is_forgotten), self._catalogue, sizes)
        times = _times(order)
        self._submit(self.folder.touch, {name: used for name, used in times.items() if isinstance(name, str)})
        spared: list[str] = []
        writing: Future[str | None] | None = None
        written = size = 0
        for part in [*order, None]:
            if isinstance(part, str):
                spared.append(part)
                continue
            keys, rows = self._gather(part) if part else ([], np.zeros(0))
            if writing:
                if (name := (yield from awaited(writing))) is None:
                    log.info("the conversations that were used longest ago do not fit --slot-save-size")
                    break
                writing, written, spared = None, written + size, [*spared, name]
            if part and keys:
                job = part.kind, keys, rows, times[part], None if is_named else set(spared)
                writing, size = self._submit(self.folder.write, *job), rows.nbytes
        return written

    def _gather(self, batch: PendingEntry) -> tuple[list[Key], np.ndarray]:
        items, packing = (
            {key: item for key, item in batch.items.items() if not item.is_forgotten},
            self._packings[batch.kind],
        )
        rows = np.empty((len(items), packing.size), np.uint8)
        for item, row in zip(items.values(), rows, strict=True):
            packing.pack(item.read(), row)
        return list(items), rows

    def _read(self, run: list[Found]) -> Future[np.ndarray | None]:
        return self._submit(self.folder.read, run[0].entry, self._packings[run[0].entry.kind].size)

    def _insert(self, cache: PrefixCache, tokens: Sequence[int], run: list[Found], rows: np.ndarray) -> bool:
        kind, start = run[0].entry.kind, tokens[: run[-1].end]
        unpacked = [self._packings[kind].unpack(rows[row.number]) for row in run]
        return cache.add_pages(start, unpacked) if kind == PAGES else cache.add_snapshot(start, *unpacked)

    def _find(self, tokens: Sequence[int]) -> list[Found]:
        return self._catalogue.find(tokens, self._page_tokens, SNAPSHOTS in self._packings)

    def _list(self) -> None:
        if (entries := self.folder.entries()) != self._catalogue.entries:
            self._catalogue = Catalogue(self.folder.fingerprint, entries, self.folder.named.heir)

    def _submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        try:
            return self._worker.submit(function, *arguments)
        except RuntimeError:
            raise OSError("the program is ending") from None

    def _await(self, function: Callable[..., Result], *arguments: Any) -> Pieces[Result]:
        return awaited(self._submit(function, *arguments))


def _length(found: list[Found]) -> int:
    return found[-1].end if found else 0


def _names(found: list[Found]) -> list[str]:
    return [entry.path.name for entry in dict.fromkeys(row.entry for row in found)]


def _times(entries: Sequence[Result]) -> dict[Result, int]:
    """Now, with each a little older than the one before it: a conversation is evicted from its end."""
    now = time.time_ns()
    return {entry: now - 1000 * rank for rank, entry in enumerate(entries)}
