"""The prefix cache: a tree of pages, with snapshots of recurrent state at some positions.

A path is let go from its leaf up, so a page is always displaced and forgotten before its parent.
"""

import bisect
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from jinfer.kv_cache.allocator import CacheAllocator, Item, Storage

Tokens = tuple[int, ...]
T = TypeVar("T")


class Siblings(Generic[T]):
    """The children of a node in the tree. There may be one for each prompt that has ever been asked.

    They are in the order of their tokens, so that each lookup is a binary search. Several may have the same tokens.
    """

    def __init__(self) -> None:
        self._tokens: list[Tokens] = []
        self._items: list[T] = []

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def add(self, tokens: Tokens, item: T) -> None:
        index = bisect.bisect_right(self._tokens, tokens)
        self._tokens.insert(index, tokens)
        self._items.insert(index, item)

    def remove(self, tokens: Tokens, item: T) -> None:
        index = self._items.index(item, bisect.bisect_left(self._tokens, tokens))
        del self._tokens[index]
        del self._items[index]

    def starting_with(self, tokens: Tokens, other_than: T | None = None) -> T | None:
        """Gives an item whose tokens start with these, and by preference one that has no more."""
        for index in range(bisect.bisect_left(self._tokens, tokens), len(self._tokens)):
            if self._items[index] is not other_than:
                return self._items[index] if self._tokens[index][: len(tokens)] == tokens else None
        return None

    def starts_of(self, tokens: Tokens) -> list[T]:
        """Gives the items whose tokens are a shorter start of these."""
        found = []
        end = bisect.bisect_left(self._tokens, tokens)
        while end:
            before = self._tokens[end - 1]
            shared = common(before, tokens)
            if shared == len(before):
                end -= 1
                found.append(self._items[end])
            else:
                end = bisect.bisect_right(self._tokens, tokens[:shared])
        return found

    def closest(self, tokens: Tokens) -> tuple[T | None, int]:
        """Gives the item that shares the longest start with `tokens`, if any shares one, and that length."""
        place = bisect.bisect_left(self._tokens, tokens)
        best = None
        longest = 0
        for index in (place, place - 1):
            if 0 <= index < len(self._tokens):
                shared = common(self._tokens[index], tokens)
                if shared > longest:
                    best = self._items[index]
                    longest = shared
        return best, longest


def common(first: Tokens, second: Tokens) -> int:
    """Gives the length of the start that both have."""
    if first[: len(second)] == second:
        return len(second)
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


class RadixNode:
    """A place in the tree at a page boundary."""

    def __init__(self) -> None:
        self.children: Siblings[Page] = Siblings()
        self.snapshots: dict[
            Tokens, StateSnapshot
        ] = {}  # by the tokens between here and the snapshot: less than a page

    def snapshots_along(self, tokens: Tokens) -> list["StateSnapshot"]:
        """Gives those that lie here or after a start of `tokens`, the furthest first."""
        if not self.snapshots:
            return []
        found = (self.snapshots.get(tokens[:length]) for length in range(len(tokens), -1, -1))
        return [snapshot for snapshot in found if snapshot]


class Page(Item, RadixNode):
    """A page that is not full is a leaf. Only the sequence that made it adds to it, and others copy it."""

    def __init__(self, allocator: CacheAllocator, place: int, parent: RadixNode) -> None:
        Item.__init__(self, allocator, place)
        RadixNode.__init__(self)
        self.parent, self.users = parent, 1
        self.tokens: Tokens = ()
        parent.children.add(self.tokens, self)

    def set_tokens(self, tokens: Tokens) -> None:
        self.parent.children.remove(self.tokens, self)
        self.tokens = tokens
        self.parent.children.add(tokens, self)

    def forget(self) -> None:
        for snapshot in list(self.snapshots.values()):
            snapshot.forget()
        self.parent.children.remove(self.tokens, self)
        super().forget()


class StateSnapshot(Item):
    def __init__(self, allocator: CacheAllocator, place: int, branch: RadixNode, tail: Tokens) -> None:
        super().__init__(allocator, place)
        self.branch, self.tail = branch, tail
        branch.snapshots[tail] = self

    def forget(self) -> None:
        del self.branch.snapshots[self.tail]
        super().forget()


@dataclass
class PrefixMatch:
    """`length` tokens need no computing: whole `pages`, the start of `partial`, and the state in `snapshot`."""

    length: int = 0
    pages: list[Page] = field(default_factory=list)
    partial: Page | None = None
    snapshot: StateSnapshot | None = None
    shared: int = 0  # tokens in common with the tree; more than `length` where a snapshot is lacking


@dataclass
class PageTable:
    """The places of a running sequence's pages. The first of them are in the tree, as `path`."""

    places: MutableSequence[int] = field(default_factory=lambda: array("i"))  # NumPy copies this whole, at every step
    path: list[Page] = field(default_factory=list)


class PrefixCache:
    """`snapshots` is None for a model without recurrent state. Its storage also holds the running sequences' slots."""

    def __init__(self, page_tokens: int, pages: CacheAllocator, snapshots: CacheAllocator | None) -> None:
        self.page_tokens, self.pages, self.snapshots = page_tokens, pages, snapshots
        self.root = RadixNode()

    def find(self, tokens: Sequence[int]) -> PrefixMatch:
        """The longest start of `tokens` that need not be computed."""
        path = self._path(tokens)
        best, extra = self._branch(path, len(path)).children.closest(self._piece(tokens, len(path)))
        shared = len(path) * self.page_tokens + extra
        if self.snapshots is None:
            return PrefixMatch(shared, path, best, None, shared)
        for depth in range(len(path), -1, -1):
            branch = self._branch(path, depth)
            for snapshot in branch.snapshots_along(self._piece(tokens, depth)):
                partial = branch.children.starting_with(snapshot.tail) if snapshot.tail else None
                if partial or not snapshot.tail:
                    return PrefixMatch(
                        depth * self.page_tokens + len(snapshot.tail), path[:depth], partial, snapshot, shared
                    )
        return PrefixMatch(shared=shared)

    def fits(self, hit: PrefixMatch, length: int) -> bool:
        return self._pages_for(length) - sum(page.users > 0 for page in hit.pages) <= self.pages.available

    def open(self, hit: PrefixMatch, length: int, slot: int) -> PageTable:
        """Pages for `length` tokens that start with the hit, whose state goes to `slot`. They must fit."""
        # Taking a page may forget these two, so they are read first.
        partial = hit.partial.read() if hit.partial else None
        if hit.snapshot:
            hit.snapshot.allocator.storage.write(slot, hit.snapshot.read())
            hit.snapshot.allocator.let_go(hit.snapshot)
        for page in hit.pages:
            self._use(page)
        page_table = PageTable(array("i", map(self.pages.restore, hit.pages)), list(hit.pages))
        self.grow(page_table, length)
        if hit.partial:
            self.pages.storage.write(page_table.places[len(hit.pages)], partial)
        return page_table

    def grow(self, page_table: PageTable, length: int) -> bool:
        if (lacking := self._pages_for(length) - len(page_table.places)) > self.pages.available:
            return False
        for _ in range(lacking):
            page_table.places.append(self.pages.take())
        return True

    def publish(self, page_table: PageTable, tokens: Sequence[int], computed: int) -> None:
        """Lets other sequences find the first `computed` tokens."""
        path = page_table.path
        first = len(path) - bool(path and len(path[-1].tokens) < self.page_tokens)
        for depth in range(first, self._pages_for(computed)):
            if depth == len(path):
                path.append(Page(self.pages, page_table.places[depth], self._branch(path, depth)))
            page = path[depth]
            page.set_tokens(self._piece(tokens, depth)[: computed - depth * self.page_tokens])
            if len(page.tokens) == self.page_tokens and (twin := self._twin(page)):
                self._use(twin)
                page.forget()
                path[depth], page_table.places[depth] = twin, self.pages.restore(twin)

    def snapshot(self, page_table: PageTable, tokens: Sequence[int], position: int, slot: int) -> None:
        """Keeps the state in `slot`, which is that after `position` published tokens; if there is room for any."""
        self._keep(*self._locate(page_table, tokens, position), lambda storage: storage.read(slot))

    def refresh(self, page_table: PageTable, tokens: Sequence[int], positions: Iterable[int]) -> None:
        """Counts the snapshots at these published positions as just used."""
        for position in positions:
            branch, tail = self._locate(page_table, tokens, position)
            if snapshot := branch.snapshots.get(tail):
                snapshot.allocator.let_go(snapshot)

    def close(self, page_table: PageTable) -> None:
        for place in page_table.places[len(page_table.path) :]:
            self.pages.give_back(place)
        for page in reversed(page_table.path):
            page.users -= 1
            if len(page.tokens) < self.page_tokens and self._twin(page):
                page.forget()
            elif not page.users:
                self.pages.let_go(page)

    def add_pages(self, tokens: Sequence[int], rows: Sequence[Any]) -> bool:
        """Caches the last pages of `tokens` from elsewhere. False if those before them are gone, or with no room."""
        path, first = self._path(tokens), self._pages_for(len(tokens)) - len(rows)
        if len(path) < first or not self.fits(PrefixMatch(pages=path), len(tokens)):
            return False
        page_table = self.open(PrefixMatch(pages=path), len(tokens), -1)
        for depth in range(len(path), len(page_table.places)):
            self.pages.storage.write(page_table.places[depth], rows[depth - first])
        self.publish(page_table, tokens, len(tokens))
        self.close(page_table)
        return True

    def add_snapshot(self, tokens: Sequence[int], row: Any) -> bool:
        """Likewise for the state after `tokens`."""
        path, whole = self._path(tokens), len(tokens) // self.page_tokens
        if len(path) < whole or not self.fits(PrefixMatch(pages=path), whole * self.page_tokens):
            return False
        page_table = self.open(PrefixMatch(pages=path), whole * self.page_tokens, -1)
        self._keep(*self._locate(page_table, tokens, len(tokens)), lambda _: row)
        self.close(page_table)
        return True

    def erase(self, tokens: Sequence[int]) -> None:
        """Forgets the pages of `tokens` from their end, up to the first that something else needs."""
        path = self._path(tokens)
        piece = self._piece(tokens, len(path))
        last = self._branch(path, len(path)).children.starting_with(piece)
        if last and last.tokens == piece:
            path.append(last)
        while path and not (path[-1].users or path[-1].children):
            (page := path.pop()).forget()
            for snapshot in page.parent.snapshots_along(page.tokens):
                if snapshot.tail and not page.parent.children.starting_with(snapshot.tail):
                    snapshot.forget()

    def by_recency(self) -> list[Page]:
        """The idle pages, the most recently used first."""
        items = [*self.pages.spill.idle, *self.pages.idle]
        return [item for item in reversed(items) if isinstance(item, Page)]

    def _keep(self, branch: RadixNode, tail: Tokens, row: Callable[[Storage], Any]) -> None:
        if not (self.snapshots and self.snapshots.available):
            return
        if tail not in branch.snapshots:
            place = self.snapshots.take()
            self.snapshots.storage.write(place, row(self.snapshots.storage))
            StateSnapshot(self.snapshots, place, branch, tail)
        self.snapshots.let_go(branch.snapshots[tail])

    def _path(self, tokens: Sequence[int]) -> list[Page]:
        """The whole pages that `tokens` start with."""
        path: list[Page] = []
        while len(piece := self._piece(tokens, len(path))) == self.page_tokens:
            if not (child := self._branch(path, len(path)).children.starting_with(piece)):
                break
            path.append(child)
        return path

    def _twin(self, page: Page) -> Page | None:
        """A sibling that holds all that `page` does. Failing that, the idle ones that `page` covers are forgotten."""
        if twin := page.parent.children.starting_with(page.tokens, other_than=page):
            return twin
        for sibling in page.parent.children.starts_of(page.tokens):
            if not sibling.users:
                sibling.forget()
        return None

    def _use(self, page: Page) -> None:
        page.users += 1
        self.pages.hold(page)

    def _locate(self, page_table: PageTable, tokens: Sequence[int], position: int) -> tuple[RadixNode, Tokens]:
        depth, extra = divmod(position, self.page_tokens)
        return self._branch(page_table.path, depth), self._piece(tokens, depth)[:extra]

    def _branch(self, path: list[Page], depth: int) -> RadixNode:
        return path[depth - 1] if depth else self.root

    def _piece(self, tokens: Sequence[int], depth: int) -> Tokens:
        return tuple(tokens[depth * self.page_tokens : (depth + 1) * self.page_tokens])

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)
