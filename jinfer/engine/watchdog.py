"""Notices a step that hangs. A slow step is not one: only time without any sign of progress counts."""

import resource
import threading
from collections.abc import Callable

from jinfer.backends import cpu

_TICK = 1.0
_LEAST_TRAFFIC = 64 << 10  # bytes to or from a disk in a tick; a log's lines are less


class Watchdog:
    """It calls `on_hang` once, from its own thread. With `seconds` of 0 it only measures."""

    def __init__(self, seconds: float, on_hang: Callable[[], None]) -> None:
        self.stalled_seconds = 0.0
        self.seconds, self._on_hang = seconds, on_hang
        self._beats, self._is_resting, self._closed = 0, True, threading.Event()
        self.thread = threading.Thread(target=self._watch, name="jinfer-watchdog", daemon=True)
        self.thread.start()

    def beat(self) -> None:
        """A piece of work begins."""
        self._beats += 1
        self._is_resting = False

    def rest(self) -> None:
        self._is_resting = True

    def close(self) -> None:
        self._closed.set()
        self.thread.join()

    def _watch(self) -> None:
        # Ticks are counted, and no clock is read, so a process that was suspended for an hour has lost one tick.
        tick, progress, traffic = min(_TICK, self.seconds / 10 or _TICK), self._progress(), disk_traffic()
        while not self._closed.wait(tick):
            earlier, progress = progress, self._progress()
            before, traffic = traffic, disk_traffic()
            if self._is_resting or progress != earlier:
                self.stalled_seconds = 0.0
            elif traffic - before < _LEAST_TRAFFIC:  # any thread may be its cause, so it only holds the count
                self.stalled_seconds += tick
            if 0 < self.seconds <= self.stalled_seconds:
                return self._on_hang()
        return None

    def _progress(self) -> tuple[int, int]:
        return self._beats, cpu.finished_calls()


def disk_traffic() -> int:
    """The bytes that this process has read and written, through memory maps too."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return 512 * (usage.ru_inblock + usage.ru_oublock) + resource.getpagesize() * usage.ru_majflt
