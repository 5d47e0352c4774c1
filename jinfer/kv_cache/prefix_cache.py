"""The prefix cache, which gives sequences their KV cache pages and keeps what they have computed in a radix tree.

Each node of the tree is a KV cache page, and may have snapshots of recurrent state.
"""

import bisect
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from jinfer.kv_cache.allocator import CacheAllocator, CacheItem, Storage

Tokens = tuple[int, ...]
T = TypeVar("T")


class RadixNode:
    """A position in the tree at a page boundary: the root, or the end of a page."""

    def __init__(self) -> None:
        self.children: PrefixMap[Page] = PrefixMap()
        self.snapshots: dict[Tokens, StateSnapshot] = {}  # by their `tail`

    def snapshots_along(self, tokens: Tokens) -> list["StateSnapshot"]:
        """Returns the snapshots whose tail is a prefix of `tokens`, the longest first."""
        if not self.snapshots:
            return []
        found = (self.snapshots.get(tokens[:length]) for length in range(len(tokens), -1, -1))
        return [snapshot for snapshot in found if snapshot]


class Page(CacheItem, RadixNode):
    """A KV cache page in the tree.

    A page that is not full is a leaf. Only the sequence that made it appends to it, and others copy it.
    """

    def __init__(self, allocator: CacheAllocator, index: int, parent: RadixNode) -> None:
        CacheItem.__init__(self, allocator, index)
        RadixNode.__init__(self)
        self.parent = parent
        self.ref_count = 1  # the page tables that have it
        self.tokens: Tokens = ()
        parent.children.add(self.tokens, self)

    def set_tokens(self, tokens: Tokens) -> None:
        self.parent.children.remove(self.tokens, self)
        self.tokens = tokens
        self.parent.children.add(tokens, self)

    def drop(self) -> None:
        for snapshot in list(self.snapshots.values()):
            snapshot.drop()
        self.parent.children.remove(self.tokens, self)
        super().drop()


class StateSnapshot(CacheItem):
    """The recurrent state after the tokens up to `node` and then those of `tail`, which is shorter than a page."""

    def __init__(self, allocator: CacheAllocator, index: int, node: RadixNode, tail: Tokens) -> None:
        super().__init__(allocator, index)
        self.node = node
        self.tail = tail
        node.snapshots[tail] = self

    def drop(self) -> None:
        del self.node.snapshots[self.tail]
        super().drop()


@dataclass
class PageTable:
    """The pages of a running sequence, in the order of its tokens. vLLM calls this a block table.

    The first pages are in the radix tree, where other sequences can share them, and `nodes` lists those. The rest are
    private. `page_ids` is an `array`, since NumPy copies it whole at every step.
    """

    page_ids: MutableSequence[int] = field(default_factory=lambda: array("i"))
    nodes: list[Page] = field(default_factory=list)


@dataclass
class PrefixMatch:
    """A cached prefix of `length` tokens: full `pages`, the start of `partial_page`, and the state in `snapshot`."""

    length: int = 0
    pages: list[Page] = field(default_factory=list)
    partial_page: Page | None = None
    snapshot: StateSnapshot | None = None
    shared: int = 0  # the tokens in common with the tree, which are more than `length` where a snapshot is lacking


class PrefixCache:
    """Manages the KV cache. For each sequence, the scheduler calls `match_prefix`, `allocate`, `insert` and `free`.

    `snapshots` is None for a model without recurrent state. Its storage also holds the running sequences' slots.
    """

    def __init__(self, page_tokens: int, pages: CacheAllocator, snapshots: CacheAllocator | None) -> None:
        self.page_tokens = page_tokens
        self.pages = pages
        self.snapshots = snapshots
        self.root = RadixNode()

    def match_prefix(self, tokens: Sequence[int]) -> PrefixMatch:
        """Finds the longest prefix of `tokens` that need not be computed. With recurrent state, a snapshot ends it."""
        path = self._match_full_pages(tokens)
        rest = self._tokens_of_page(tokens, len(path))
        closest, extra = self._node_at(path, len(path)).children.longest_match(rest)
        shared = len(path) * self.page_tokens + extra
        if self.snapshots is None:
            return PrefixMatch(shared, path, partial_page=closest, shared=shared)
        for depth in range(len(path), -1, -1):
            node = self._node_at(path, depth)
            for snapshot in node.snapshots_along(self._tokens_of_page(tokens, depth)):
                partial_page = node.children.starting_with(snapshot.tail) if snapshot.tail else None
                if partial_page or not snapshot.tail:
                    length = depth * self.page_tokens + len(snapshot.tail)
                    return PrefixMatch(length, path[:depth], partial_page, snapshot, shared)
        return PrefixMatch(shared=shared)

    def can_allocate(self, match: PrefixMatch, length: int) -> bool:
        """Whether there are pages for `length` tokens. Matched pages that a running sequence has cost nothing."""
        in_use = sum(page.ref_count > 0 for page in match.pages)
        return self._pages_for(length) - in_use <= self.pages.available

    def allocate(self, match: PrefixMatch, length: int, slot: int) -> PageTable:
        """Returns pages for `length` tokens that start with the match, whose recurrent state is copied to `slot`.

        Full pages are shared, and a partial page is copied. Call `can_allocate` first.
        """
        # Allocating a page may drop the partial page and the snapshot, so they are read first.
        partial_row = match.partial_page.read() if match.partial_page else None
        if match.snapshot:
            match.snapshot.allocator.storage.write(slot, match.snapshot.read())
            match.snapshot.allocator.unpin(match.snapshot)
        for page in match.pages:
            self._add_reference(page)
        page_ids = array("i", map(self.pages.swap_in, match.pages))
        page_table = PageTable(page_ids, list(match.pages))
        self.extend(page_table, length)
        if match.partial_page:
            self.pages.storage.write(page_ids[len(match.pages)], partial_row)
        return page_table

    def extend(self, page_table: PageTable, length: int) -> bool:
        """Allocates pages until the table holds `length` tokens. If there are too few, it only returns False."""
        lacking = self._pages_for(length) - len(page_table.page_ids)
        if lacking > self.pages.available:
            return False
        for _ in range(lacking):
            page_table.page_ids.append(self.pages.allocate())
        return True

    def insert(self, page_table: PageTable, tokens: Sequence[int], computed: int) -> None:
        """Puts the pages of the first `computed` tokens into the radix tree, where other sequences can match them.

        If the tree already has one of the full pages, the sequence takes that one, and its own is freed.
        """
        path = page_table.nodes
        first = len(path)
        if path and not self._is_full(path[-1]):
            first -= 1
        for depth in range(first, self._pages_for(computed)):
            if depth == len(path):
                path.append(Page(self.pages, page_table.page_ids[depth], self._node_at(path, depth)))
            page = path[depth]
            page.set_tokens(self._tokens_of_page(tokens, depth)[: computed - depth * self.page_tokens])
            duplicate = self._deduplicate(page) if self._is_full(page) else None
            if duplicate:
                self._add_reference(duplicate)
                page.drop()
                path[depth] = duplicate
                page_table.page_ids[depth] = self.pages.swap_in(duplicate)

    def free(self, page_table: PageTable) -> None:
        """Frees a sequence's pages. Those in the tree stay cached, and become evictable when no sequence has them.

        They are unpinned from the leaf up, so a page is always evicted before its parent.
        """
        for page_id in page_table.page_ids[len(page_table.nodes) :]:
            self.pages.free(page_id)
        for page in reversed(page_table.nodes):
            page.ref_count -= 1
            if not self._is_full(page) and self._deduplicate(page):
                page.drop()
            elif page.ref_count == 0:
                self.pages.unpin(page)

    def take_snapshot(self, page_table: PageTable, tokens: Sequence[int], position: int, slot: int) -> None:
        """Caches the recurrent state in `slot`, which is the state after `position` inserted tokens."""
        node, tail = self._locate(page_table, tokens, position)
        self._store_snapshot(node, tail, lambda storage: storage.read(slot))

    def touch_snapshots(self, page_table: PageTable, tokens: Sequence[int], positions: Iterable[int]) -> None:
        """Makes the snapshots at these inserted positions the most recently used."""
        for position in positions:
            node, tail = self._locate(page_table, tokens, position)
            snapshot = node.snapshots.get(tail)
            if snapshot:
                snapshot.allocator.unpin(snapshot)

    def load_pages(self, tokens: Sequence[int], rows: Sequence[Any]) -> bool:
        """Caches `rows` as the last pages of `tokens`. Returns False if earlier pages are gone, or there is no room."""
        match = PrefixMatch(pages=self._match_full_pages(tokens))
        first = self._pages_for(len(tokens)) - len(rows)
        if len(match.pages) < first or not self.can_allocate(match, len(tokens)):
            return False
        page_table = self.allocate(match, len(tokens), slot=-1)
        for depth in range(len(match.pages), len(page_table.page_ids)):
            self.pages.storage.write(page_table.page_ids[depth], rows[depth - first])
        self.insert(page_table, tokens, len(tokens))
        self.free(page_table)
        return True

    def load_snapshot(self, tokens: Sequence[int], row: Any) -> bool:
        """Caches `row` as the recurrent state after `tokens`. Returns False in the same cases as `load_pages`."""
        match = PrefixMatch(pages=self._match_full_pages(tokens))
        full_pages = len(tokens) // self.page_tokens
        length = full_pages * self.page_tokens
        if len(match.pages) < full_pages or not self.can_allocate(match, length):
            return False
        page_table = self.allocate(match, length, slot=-1)
        node, tail = self._locate(page_table, tokens, len(tokens))
        self._store_snapshot(node, tail, lambda _: row)
        self.free(page_table)
        return True

    def erase(self, tokens: Sequence[int]) -> None:
        """Drops the pages of `tokens` from their end, up to the first that another sequence or prefix needs."""
        path = self._match_full_pages(tokens)
        rest = self._tokens_of_page(tokens, len(path))
        last = self._node_at(path, len(path)).children.starting_with(rest)
        if last and last.tokens == rest:
            path.append(last)
        for page in reversed(path):
            if page.ref_count or page.children:
                return
            page.drop()
            for snapshot in page.parent.snapshots_along(page.tokens):
                if snapshot.tail and not page.parent.children.starting_with(snapshot.tail):
                    snapshot.drop()

    def evictable_pages(self) -> list[Page]:
        """Returns the cached pages that no sequence has, the most recently used first."""
        items = [*self.pages.swap.evictable, *self.pages.evictable]
        return [item for item in reversed(items) if isinstance(item, Page)]

    def _store_snapshot(self, node: RadixNode, tail: Tokens, read_row: Callable[[Storage], Any]) -> None:
        """Adds a snapshot, or touches the one that is there. It does nothing if the plan has room for none."""
        if not (self.snapshots and self.snapshots.available):
            return
        if tail not in node.snapshots:
            index = self.snapshots.allocate()
            self.snapshots.storage.write(index, read_row(self.snapshots.storage))
            StateSnapshot(self.snapshots, index, node, tail)
        self.snapshots.unpin(node.snapshots[tail])

    def _match_full_pages(self, tokens: Sequence[int]) -> list[Page]:
        path: list[Page] = []
        node = self.root
        for depth in range(len(tokens) // self.page_tokens):
            child = node.children.starting_with(self._tokens_of_page(tokens, depth))
            if child is None:
                break
            path.append(child)
            node = child
        return path

    def _deduplicate(self, page: Page) -> Page | None:
        """Returns a sibling with all the tokens of `page`. If none has them, drops the unused ones that it covers."""
        duplicate = page.parent.children.starting_with(page.tokens, other_than=page)
        if duplicate:
            return duplicate
        for sibling in page.parent.children.prefixes_of(page.tokens):
            if sibling.ref_count == 0:
                sibling.drop()
        return None

    def _add_reference(self, page: Page) -> None:
        page.ref_count += 1
        self.pages.pin(page)

    def _locate(self, page_table: PageTable, tokens: Sequence[int], position: int) -> tuple[RadixNode, Tokens]:
        """Returns the node and the tail of a snapshot at `position`."""
        depth, extra = divmod(position, self.page_tokens)
        return self._node_at(page_table.nodes, depth), self._tokens_of_page(tokens, depth)[:extra]

    def _node_at(self, path: list[Page], depth: int) -> RadixNode:
        return path[depth - 1] if depth else self.root

    def _tokens_of_page(self, tokens: Sequence[int], depth: int) -> Tokens:
        return tuple(tokens[depth * self.page_tokens : (depth + 1) * self.page_tokens])

    def _is_full(self, page: Page) -> bool:
        return len(page.tokens) == self.page_tokens

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_tokens)


class PrefixMap(Generic[T]):
    """Maps runs of tokens to items, and finds them by prefix. Several items may have the same tokens.

    A node may have a child for each prompt that was ever asked, so the keys are sorted and lookups are binary searches.
    """

    def __init__(self) -> None:
        self._keys: list[Tokens] = []
        self._items: list[T] = []

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, tokens: Tokens, item: T) -> None:
        index = bisect.bisect_right(self._keys, tokens)
        self._keys.insert(index, tokens)
        self._items.insert(index, item)

    def remove(self, tokens: Tokens, item: T) -> None:
        index = self._items.index(item, bisect.bisect_left(self._keys, tokens))
        del self._keys[index]
        del self._items[index]

    def starting_with(self, tokens: Tokens, other_than: T | None = None) -> T | None:
        """Returns an item whose key starts with `tokens`, and by preference one whose key equals them."""
        for index in range(bisect.bisect_left(self._keys, tokens), len(self._keys)):
            if self._items[index] is not other_than:
                return self._items[index] if self._keys[index][: len(tokens)] == tokens else None
        return None

    def prefixes_of(self, tokens: Tokens) -> list[T]:
        """Returns the items whose key is a proper prefix of `tokens`."""
        found = []
        end = bisect.bisect_left(self._keys, tokens)
        while end:
            before = self._keys[end - 1]
            shared = _common_prefix_length(before, tokens)
            if shared == len(before):
                end -= 1
                found.append(self._items[end])
            else:
                end = bisect.bisect_right(self._keys, tokens[:shared])
        return found

    def longest_match(self, tokens: Tokens) -> tuple[T | None, int]:
        """Returns the item whose key shares the longest prefix with `tokens`, if any shares one, and that length."""
        after = bisect.bisect_left(self._keys, tokens)
        best = None
        longest = 0
        for index in (after, after - 1):
            if 0 <= index < len(self._keys):
                shared = _common_prefix_length(self._keys[index], tokens)
                if shared > longest:
                    best = self._items[index]
                    longest = shared
        return best, longest


def _common_prefix_length(first: Tokens, second: Tokens) -> int:
    if first[: len(second)] == second:
        return len(second)
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return len(first)
