"""Finds stored pages and snapshots by their tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS, Entry, Key
from jinfer.kv_cache.disk.inheritance import inherited
from jinfer.kv_cache.prefix import Siblings, Tokens
from jinfer.kv_cache.scopes import NO_OWNER


class Row(NamedTuple):
    entry: Entry
    number: int


class Found(NamedTuple):
    """A row that serves a prompt up to the position `end`."""

    entry: Entry
    number: int
    end: int


class Catalogue:
    """It never changes, so any thread may use it. The entries of version 1 serve the `heir`."""

    def __init__(self, fingerprint: str, entries: list[Entry], heir: str = NO_OWNER) -> None:
        self.fingerprint, self.entries = fingerprint, entries
        rows: dict[str, dict[str, dict[Tokens, Row]]] = {PAGES: {}, SNAPSHOTS: {}}
        for entry in inherited(entries, fingerprint, heir):
            for number, key in enumerate(entry.keys):
                rows[entry.kind].setdefault(key.start, {}).setdefault(key.tokens, Row(entry, number))
        self._snapshots = rows[SNAPSHOTS]
        self._pages: dict[str, Siblings[Row]] = {start: Siblings() for start in rows[PAGES]}
        for start, pages in rows[PAGES].items():
            for tokens in sorted(pages):
                self._pages[start].add(tokens, pages[tokens])

    def holder(self, kind: str, key: Key) -> Entry | None:
        """A page may also be the start of a fuller one."""
        if kind == PAGES:
            row = self._pages.get(key.start, Siblings()).starting_with(key.tokens)
        else:
            row = self._snapshots.get(key.start, {}).get(key.tokens)
        return row.entry if row else None

    def find(self, tokens: Sequence[int], page_tokens: int, is_recurrent: bool) -> list[Found]:
        """All the rows along the longest start of `tokens` that need not be computed. The last one ends with it."""
        found = list(self._along(tokens, page_tokens))
        while is_recurrent and found and found[-1].entry.kind == PAGES:
            found.pop()
        return [row._replace(end=min(row.end, found[-1].end)) for row in found]

    def _along(self, tokens: Sequence[int], page_tokens: int) -> Iterator[Found]:
        """Each page comes before the snapshots that need it."""
        start = self.fingerprint
        for position in range(0, len(tokens) + 1, page_tokens):
            piece = tuple(tokens[position : position + page_tokens])
            page, shared = self._pages.get(start, Siblings()).closest(piece)
            snapshots = self._snapshots.get(start, {})
            if () in snapshots:
                yield Found(*snapshots[()], position)
            if page is None:
                return
            yield Found(*page, position + shared)
            for length in range(1, 1 + shared) if snapshots else ():
                if row := snapshots.get(piece[:length]):
                    yield Found(*row, position + length)
            if shared < page_tokens:
                return
            start = page.entry.ends[page.number]
