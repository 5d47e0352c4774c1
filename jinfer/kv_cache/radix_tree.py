"""The radix tree of the prefix cache. Each node is a KV cache page, and may have snapshots of recurrent state."""

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

from jinfer.kv_cache.allocator import CacheAllocator, CacheItem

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
