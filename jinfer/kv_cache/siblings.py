"""The pages that follow one place in a conversation. There may be one for each prompt that has ever been asked."""

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

Tokens = tuple[int, ...]
T = TypeVar("T")


class Siblings(Generic[T]):
    """Items in the order of their tokens, so that each lookup is a binary search. Several may have the same tokens."""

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
