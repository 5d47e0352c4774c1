"""Finds stored pages and snapshots by their tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinfer.cache.disk.entries import PAGES, SNAPSHOTS, Entry, Key
from jinfer.cache.disk.inheritance import inherited
from jinfer.cache.prefix import Tokens, common
from jinfer.cache.scopes import NO_OWNER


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
        self._rows: dict[str, dict[str, dict[Tokens, Row]]] = {PAGES: {}, SNAPSHOTS: {}}
        for entry in inherited(entries, fingerprint, heir):
            for number, key in enumerate(entry.keys):
                self._rows[entry.kind].setdefault(key.start, {}).setdefault(key.tokens, Row(entry, number))

    def holder(self, kind: str, key: Key) -> Entry | None:
        """A page may also be the start of a fuller one."""
        rows = self._rows[kind].get(key.start, {})
        row = rows.get(key.tokens)
        if not row and kind == PAGES:
            row = next((row for tokens, row in rows.items() if tokens[: len(key.tokens)] == key.tokens), None)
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
            piece, pages = tuple(tokens[position : position + page_tokens]), self._rows[PAGES].get(start, {})
            best = piece if piece in pages else max(pages, key=lambda own: common(own, piece), default=())
            shared, snapshots = (
                len(piece) if best is piece else common(best, piece),
                self._rows[SNAPSHOTS].get(start, {}),
            )
            if () in snapshots:
                yield Found(*snapshots[()], position)
            if shared:
                yield Found(*pages[best], position + shared)
            for length in range(1, 1 + shared) if snapshots else ():
                if row := snapshots.get(piece[:length]):
                    yield Found(*row, position + length)
            if shared < page_tokens:
                return
            start = pages[best].entry.ends[pages[best].number]
