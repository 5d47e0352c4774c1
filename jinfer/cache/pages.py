"""Which pages of the pool are free."""

import heapq
from collections.abc import Iterable


class FreePages:
    """Hands out the lowest numbers first, so that resident memory follows the most tokens ever in use."""

    def __init__(self, total: int) -> None:
        self._free = list(range(total))

    def __len__(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)
