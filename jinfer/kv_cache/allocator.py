"""Places on the device, such as pages, with host memory for what is displaced from them."""

import heapq
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, Protocol


class Storage(Protocol):
    """The arrays behind an allocator."""

    row_bytes: int

    def read(self, place: int) -> Any:
        """A copy of what the place holds."""

    def write(self, place: int, row: Any) -> None: ...

    def to_host(self, row: Any) -> Any: ...


class Item:
    """Something cached: in a place on the device, or `saved` on the host."""

    def __init__(self, allocator: "CacheAllocator", place: int) -> None:
        self.allocator = allocator
        self.place: int | None = place
        self.saved: Any = None

    @property
    def is_forgotten(self) -> bool:
        return self.place is None and self.saved is None

    def read(self) -> Any:
        return self.saved if self.place is None else self.allocator.storage.read(self.place)

    def forget(self) -> None:
        """Gives up its memory for good. Subclasses also take it out of whatever refers to it."""
        self.allocator.hold(self)
        self.allocator.vacate(self)


class HostSwap:
    """Host memory that several shelves share. What has lain here unused the longest is forgotten first."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self.idle: OrderedDict[Item, None] = OrderedDict()

    def make_room(self, size: int) -> bool:
        while size <= self.budget < self.used + size and self.idle:
            next(iter(self.idle)).forget()
        return self.used + size <= self.budget


class CacheAllocator:
    """Hands out the lowest free place, so that resident memory follows use; then that of the longest idle item."""

    def __init__(self, places: Iterable[int], storage: Storage, spill: HostSwap) -> None:
        self.storage, self.spill = storage, spill
        self.free = sorted(places)
        self.idle: OrderedDict[Item, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    def take(self) -> int:
        if not self.free:
            self._displace(next(iter(self.idle)))
        return heapq.heappop(self.free)

    def give_back(self, place: int) -> None:
        heapq.heappush(self.free, place)

    def hold(self, item: Item) -> None:
        """Keeps an item where it is."""
        self.idle.pop(item, None)
        self.spill.idle.pop(item, None)

    def let_go(self, item: Item) -> None:
        """Makes an item the last one to be displaced or forgotten."""
        self.hold(item)
        (self.spill if item.place is None else self).idle[item] = None

    def restore(self, item: Item) -> int:
        """The place of a held item, which is brought back to the device if need be."""
        if item.place is not None:
            return item.place
        row = item.saved
        self.vacate(item)
        item.place = self.take()
        self.storage.write(item.place, row)
        return item.place

    def vacate(self, item: Item) -> None:
        if item.place is None:
            self.spill.used -= self.storage.row_bytes
        else:
            self.give_back(item.place)
        item.place = item.saved = None

    def _displace(self, item: Item) -> None:
        has_room = self.spill.make_room(self.storage.row_bytes)
        if item.place is None:  # it went with something that was forgotten to make room
            return
        if not has_room:
            item.forget()
            return
        row = self.storage.to_host(item.read())
        self.vacate(item)
        item.saved = row
        self.spill.used += self.storage.row_bytes
        self.let_go(item)
