"""Allocates KV cache pages or snapshots of recurrent state, with LRU eviction and swapping to the host."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Protocol


class Storage(Protocol):
    """The device arrays behind an allocator. A row of them is one page, or one sequence's recurrent state."""

    row_bytes: int

    def read(self, index: int, /) -> Any:
        """Returns a copy of a row."""

    def write(self, index: int, row: Any, /) -> None: ...

    def to_host(self, row: Any, /) -> Any: ...


class CacheItem:
    """A cached page or snapshot. It is on the device at `index`, swapped out to `host_copy`, or dropped."""

    def __init__(self, allocator: "CacheAllocator", index: int) -> None:
        self.allocator = allocator
        self.index: int | None = index
        self.host_copy: Any = None

    @property
    def is_dropped(self) -> bool:
        return self.index is None and self.host_copy is None

    def read(self) -> Any:
        return self.host_copy if self.index is None else self.allocator.storage.read(self.index)

    def drop(self) -> None:
        """Frees its memory for good. Subclasses also remove it from the radix tree."""
        self.allocator.pin(self)
        self.allocator.free_item(self)


class HostSwap:
    """The swap space in host memory, which several allocators share. Its `budget` is in bytes."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self.evictable: OrderedDict[CacheItem, None] = OrderedDict()  # the least recently used first

    def make_room(self, size: int) -> bool:
        """Drops the least recently used items until `size` bytes fit, and returns whether they do."""
        if size > self.budget:
            return False
        while self.used + size > self.budget and self.evictable:
            next(iter(self.evictable)).drop()
        return self.used + size <= self.budget


class CacheAllocator:
    """Allocates the rows of a storage. The lowest free row goes first, so that resident memory follows use."""

    def __init__(self, indices: Iterable[int], storage: Storage, swap: HostSwap) -> None:
        self.storage = storage
        self.swap = swap
        self.free_list = sorted(indices)  # a heap
        self.evictable: OrderedDict[CacheItem, None] = OrderedDict()  # the least recently used first

    @property
    def available(self) -> int:
        """The number of rows that are free or can be evicted."""
        return len(self.free_list) + len(self.evictable)

    def allocate(self) -> int:
        """Returns the index of a row. If none is free, it evicts the least recently used item."""
        if not self.free_list:
            self._evict(next(iter(self.evictable)))
        return heapq.heappop(self.free_list)

    def free(self, index: int) -> None:
        heapq.heappush(self.free_list, index)

    def free_item(self, item: CacheItem) -> None:
        """Frees the memory that an item takes, on the device or on the host."""
        if item.index is None:
            self.swap.used -= self.storage.row_bytes
        else:
            self.free(item.index)
        item.index = None
        item.host_copy = None

    def pin(self, item: CacheItem) -> None:
        """Protects an item from eviction."""
        self.evictable.pop(item, None)
        self.swap.evictable.pop(item, None)

    def unpin(self, item: CacheItem) -> None:
        """Makes an item evictable, as the most recently used. It need not have been pinned."""
        self.pin(item)
        if item.index is None:
            self.swap.evictable[item] = None
        else:
            self.evictable[item] = None

    def swap_in(self, item: CacheItem) -> int:
        """Brings a pinned item back to the device if it was swapped out, and returns its index."""
        if item.index is not None:
            return item.index
        row = item.host_copy
        self.free_item(item)
        item.index = self.allocate()
        self.storage.write(item.index, row)
        return item.index

    def _evict(self, item: CacheItem) -> None:
        """Frees an item's row. The item is swapped out to the host, or dropped if there is no room."""
        has_room = self.swap.make_room(self.storage.row_bytes)
        if item.index is None:  # it is a snapshot, and its page was dropped to make room
            return
        if not has_room:
            item.drop()
            return
        row = self.storage.to_host(item.read())
        self.free_item(item)
        item.host_copy = row
        self.swap.used += self.storage.row_bytes
        self.unpin(item)
