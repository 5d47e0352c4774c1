"""What a save has to do: which entries already hold parts of the prefix cache, and which new ones take the rest."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from jinfer.kv_cache.allocator import Item
from jinfer.kv_cache.disk.catalogue import Catalogue
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS, Key
from jinfer.kv_cache.prefix import Page, PrefixCache, RadixNode, StateSnapshot


@dataclass(eq=False)
class PendingEntry:
    """An entry to be written. A checkpoint has a fixed cost, so short conversations share one."""

    kind: str
    items: dict[Key, Item] = field(default_factory=dict)


def survey(
    cache: PrefixCache, pages: Iterable[Page], catalogue: Catalogue, rows: Mapping[str, int]
) -> list[str | PendingEntry]:
    """The entries for these pages, by name or as batches of up to so many `rows`, in the order of their need.

    A page comes after those that it follows, so whatever a deadline or the budget cuts off, the rest is of use.
    """
    order: dict[str | PendingEntry, None] = {}
    filling: dict[str, PendingEntry] = {}
    for kind, key, item in _parts(cache, pages, catalogue.fingerprint):
        if entry := catalogue.holder(kind, key):
            order[entry.path.name] = None
            continue
        if kind not in filling or len(filling[kind].items) >= rows[kind]:
            filling[kind] = PendingEntry(kind)
            order[filling[kind]] = None
        filling[kind].items[key] = item
    return list(order)


def _parts(cache: PrefixCache, pages: Iterable[Page], fingerprint: str) -> Iterator[tuple[str, Key, Item]]:
    """With recurrent state, pages are of no use past the last snapshot."""
    ends: dict[RadixNode, str] = {cache.root: fingerprint}
    seen: set[StateSnapshot] = set()
    for last in (page for page in pages if not cache.snapshots or _snapshots_in(page)):
        path: list[Page] = []
        while (branch := path[-1].parent if path else last) not in ends and isinstance(branch, Page):
            path.append(branch)
        for page in reversed(path):
            key = Key(ends[page.parent], page.tokens)
            ends[page] = key.end
            yield PAGES, key, page
            for snapshot in (snapshot for snapshot in _snapshots_in(page) if snapshot not in seen):
                seen.add(snapshot)
                yield SNAPSHOTS, Key(ends[snapshot.branch], snapshot.tail), snapshot


def _snapshots_in(page: Page) -> list[StateSnapshot]:
    """Those after any of its tokens."""
    others = page.parent.snapshots
    tails = [page.tokens[:length] for length in range(1, 1 + len(page.tokens))] if others else []
    return [found for found in (*map(others.get, tails), page.snapshots.get(())) if found]
