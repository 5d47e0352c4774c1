"""Plans a save: which entries on disk already hold parts of the prefix cache, and which new ones take the rest."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from jinfer.kv_cache.allocator import CacheItem
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS, RowKey
from jinfer.kv_cache.disk.index import DiskIndex
from jinfer.kv_cache.prefix_cache import Page, PrefixCache, RadixNode, StateSnapshot


@dataclass(eq=False)
class PendingEntry:
    """An entry to be written. A checkpoint has a fixed cost, so short conversations share one."""

    kind: str
    items: dict[RowKey, CacheItem] = field(default_factory=dict)


def plan_save(
    cache: PrefixCache, pages: Iterable[Page], index: DiskIndex, max_rows: Mapping[str, int]
) -> list[str | PendingEntry]:
    """Returns the entries that these pages need, in order: the names of existing ones, and new ones to be written.

    A page comes after its ancestors, so whatever a deadline or the budget cuts off, the rest is of use.
    """
    order: dict[str | PendingEntry, None] = {}
    filling: dict[str, PendingEntry] = {}
    for kind, key, item in _items_to_save(cache, pages, index.fingerprint):
        entry = index.entry_with(kind, key)
        if entry:
            order[entry.path.name] = None
            continue
        if kind not in filling or len(filling[kind].items) >= max_rows[kind]:
            filling[kind] = PendingEntry(kind)
            order[filling[kind]] = None
        filling[kind].items[key] = item
    return list(order)


def _items_to_save(
    cache: PrefixCache, pages: Iterable[Page], fingerprint: str
) -> Iterator[tuple[str, RowKey, CacheItem]]:
    """Yields the pages, their ancestors and their snapshots, each once and with its kind and key."""
    hashes: dict[RadixNode, str] = {cache.root: fingerprint}
    seen: set[StateSnapshot] = set()
    for last in pages:
        if cache.snapshots and not _snapshots_in(last):
            continue  # with recurrent state, a page is of use only on the way to a snapshot
        path: list[Page] = []
        node: RadixNode = last
        while node not in hashes and isinstance(node, Page):
            path.append(node)
            node = node.parent
        for page in reversed(path):
            key = RowKey(hashes[page.parent], page.tokens)
            hashes[page] = key.hash
            yield PAGES, key, page
            for snapshot in _snapshots_in(page):
                if snapshot not in seen:
                    seen.add(snapshot)
                    yield SNAPSHOTS, RowKey(hashes[snapshot.node], snapshot.tail), snapshot


def _snapshots_in(page: Page) -> list[StateSnapshot]:
    """Returns the snapshots that were taken after any of a page's tokens, in the order of their positions."""
    found = [snapshot for snapshot in reversed(page.parent.snapshots_along(page.tokens)) if snapshot.tail]
    if () in page.snapshots:
        found.append(page.snapshots[()])
    return found
