"""Detects a step that hangs. A slow step is no hang: only time without any sign of progress counts."""

import resource
import threading
from collections.abc import Callable

from jinfer.backends.registry import finished_calls

_TICK_SECONDS = 1.0
_MIN_TRAFFIC = 64 << 10  # bytes to or from a disk in a tick that count as work; a log's lines are less


class Watchdog:
    """Calls `on_hang` once, from its own thread, after `seconds` without progress. With 0 seconds it only measures.

    `heartbeat` returns a number that changes with each piece of work, or None while there is no work.
    """

    def __init__(self, seconds: float, heartbeat: Callable[[], int | None], on_hang: Callable[[], None]) -> None:
        self.seconds = seconds
        self.stalled_seconds = 0.0
        self._heartbeat = heartbeat
        self._on_hang = on_hang
        self._closed = threading.Event()
        self.thread = threading.Thread(target=self._watch, name="jinfer-watchdog", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self._closed.set()
        self.thread.join()

    def _watch(self) -> None:
        # It counts ticks and reads no clock, so a process that was suspended for an hour has lost one tick.
        tick = min(_TICK_SECONDS, self.seconds / 10) if self.seconds else _TICK_SECONDS
        last_progress = self._progress()
        last_traffic = disk_traffic()
        while not self._closed.wait(tick):
            progress = self._progress()
            traffic = disk_traffic()
            if self._heartbeat() is None or progress != last_progress:
                self.stalled_seconds = 0.0
            elif traffic - last_traffic < _MIN_TRAFFIC:  # any thread may cause traffic, so it only pauses the count
                self.stalled_seconds += tick
            if 0 < self.seconds <= self.stalled_seconds:
                self._on_hang()
                return
            last_progress = progress
            last_traffic = traffic

    def _progress(self) -> tuple[int | None, int]:
        return self._heartbeat(), finished_calls()


def disk_traffic() -> int:
    """Returns the bytes that this process has read and written, through memory maps too."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return 512 * (usage.ru_inblock + usage.ru_oublock) + resource.getpagesize() * usage.ru_majflt
