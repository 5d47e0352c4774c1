"""The index of the disk cache, which finds stored pages and snapshots by their tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS, Entry, RowKey
from jinfer.kv_cache.disk.version_1 import rekey_version_1
from jinfer.kv_cache.prefix_cache import PrefixMap, Tokens
from jinfer.kv_cache.scopes import NO_OWNER


class StoredRow(NamedTuple):
    entry: Entry
    number: int


class MatchedRow(NamedTuple):
    """A stored row that serves a prompt up to the position `end`."""

    entry: Entry
    number: int
    end: int


class DiskIndex:
    """Maps the keys of all entries to their rows. It is immutable, so any thread may use it."""

    def __init__(self, fingerprint: str, entries: list[Entry], version_1_owner: str = NO_OWNER) -> None:
        self.fingerprint = fingerprint
        self.entries = entries
        rows: dict[str, dict[str, dict[Tokens, StoredRow]]] = {PAGES: {}, SNAPSHOTS: {}}  # by kind, parent and tokens
        for entry in rekey_version_1(entries, fingerprint, version_1_owner):
            for number, key in enumerate(entry.keys):
                children = rows[entry.kind].setdefault(key.parent_hash, {})
                children.setdefault(key.tokens, StoredRow(entry, number))
        self._snapshots = rows[SNAPSHOTS]
        self._pages: dict[str, PrefixMap[StoredRow]] = {parent_hash: PrefixMap() for parent_hash in rows[PAGES]}
        for parent_hash, pages in rows[PAGES].items():
            for tokens in sorted(pages):
                self._pages[parent_hash].add(tokens, pages[tokens])

    def entry_with(self, kind: str, key: RowKey) -> Entry | None:
        """Returns an entry that has this row. For a page, a fuller one that starts with its tokens counts too."""
        if kind == PAGES:
            row = self._pages.get(key.parent_hash, PrefixMap()).starting_with(key.tokens)
        else:
            row = self._snapshots.get(key.parent_hash, {}).get(key.tokens)
        return row.entry if row else None

    def match_prefix(self, tokens: Sequence[int], page_tokens: int, is_recurrent: bool) -> list[MatchedRow]:
        """Returns all the rows along the longest stored prefix of `tokens`. The last one ends where the prefix does."""
        rows = list(self._rows_along(tokens, page_tokens))
        while is_recurrent and rows and rows[-1].entry.kind == PAGES:
            rows.pop()
        return [row._replace(end=min(row.end, rows[-1].end)) for row in rows]

    def _rows_along(self, tokens: Sequence[int], page_tokens: int) -> Iterator[MatchedRow]:
        """Yields the rows that match `tokens`. Each page comes before the snapshots that need it."""
        parent_hash = self.fingerprint
        for position in range(0, len(tokens) + 1, page_tokens):
            wanted = tuple(tokens[position : position + page_tokens])
            page, shared = self._pages.get(parent_hash, PrefixMap()).longest_match(wanted)
            snapshots = self._snapshots.get(parent_hash, {})
            if () in snapshots:
                yield MatchedRow(*snapshots[()], end=position)
            if page is None:
                return
            yield MatchedRow(*page, end=position + shared)
            if snapshots:
                for length in range(1, 1 + shared):
                    if wanted[:length] in snapshots:
                        yield MatchedRow(*snapshots[wanted[:length]], end=position + length)
            if shared < page_tokens:
                return
            parent_hash = page.entry.hashes[page.number]
