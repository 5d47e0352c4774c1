"""Long work that the cache's thread does in short pieces, while another thread waits for the disk."""

import concurrent.futures
import time
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
Pieces = Generator[Future[Any], None, Result]  # it yields whatever must be done before its next piece


def awaited(future: Future[Result]) -> Pieces[Result]:
    yield future
    return future.result()


class DiskTask(Generic[Result]):
    result: Result

    def __init__(self, pieces: Pieces[Result]) -> None:
        self._pieces, self.is_done = pieces, False
        self._future: Future[Any] | None = None

    def wait(self, seconds: float | None = None) -> bool:
        """Until the next piece can be done. Any thread may call it."""
        return not self._future or bool(concurrent.futures.wait([self._future], seconds).done)

    def work(self, seconds: float | None = None) -> bool:
        """For about so long, or with 0 for one piece if that is ready. True once it is done."""
        end = time.monotonic() + (seconds or 0)
        while not self.is_done and self.wait(None if seconds is None else max(0, end - time.monotonic())):
            try:
                self._future = next(self._pieces)
            except StopIteration as stop:
                self.result, self.is_done, self._future = stop.value, True, None
            if seconds is not None and time.monotonic() >= end:
                break
        return self.is_done

    def drop(self) -> None:
        """Lets go of all that it holds. It must not be worked on again."""
        self._pieces.close()
