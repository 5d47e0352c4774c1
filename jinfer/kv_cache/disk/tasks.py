"""Coroutines for disk work. The engine's thread runs them between its steps, while another thread does the I/O."""

import concurrent.futures
import time
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")
DiskCoroutine = Generator[Future[Any], None, Result]  # it yields each future that must be done before it resumes


def await_future(future: Future[Result]) -> DiskCoroutine[Result]:
    yield future
    return future.result()


class DiskTask(Generic[Result]):
    """Drives a coroutine. `result` is set once it is done."""

    result: Result

    def __init__(self, coroutine: DiskCoroutine[Result]) -> None:
        self.is_done = False
        self._coroutine = coroutine
        self._future: Future[Any] | None = None

    def wait(self, seconds: float | None = None) -> bool:
        """Waits until the coroutine can resume, and returns whether it can. Any thread may call this."""
        if self._future is None:
            return True
        return bool(concurrent.futures.wait([self._future], seconds).done)

    def run(self, seconds: float | None = None) -> bool:
        """Runs for about so long, or to the end, and returns whether it is done. With 0, it resumes once if it can."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not self.is_done:
            timeout = None if deadline is None else max(0, deadline - time.monotonic())
            if not self.wait(timeout):
                break
            try:
                self._future = next(self._coroutine)
            except StopIteration as stop:
                self.result = stop.value
                self.is_done = True
                self._future = None
            if deadline is not None and time.monotonic() >= deadline:
                break
        return self.is_done

    def cancel(self) -> None:
        """Releases all that the coroutine holds. The task must not be run again."""
        self._coroutine.close()
