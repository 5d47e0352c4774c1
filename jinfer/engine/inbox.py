"""The way from other threads into the engine's."""

import queue
import threading

from jinfer.engine.sequence import Sequence
from jinfer.errors import BusyError, UnavailableError


class Inbox:
    """It knows every open sequence, wherever that is in the engine."""

    def __init__(self) -> None:
        self.stopped: str | None = None
        self._arrivals: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._open: dict[Sequence, None] = {}
        self._door = threading.Lock()  # nothing enters once `stopped` is set

    def open(self) -> list[Sequence]:
        return [sequence for sequence in list(self._open) if not sequence.cancelled]

    def put(self, sequence: Sequence, most: int | None) -> None:
        """Refuses it if `most` are open."""
        with self._door:
            if self.stopped:
                raise UnavailableError(self.stopped)
            if most is not None and len(self._open) >= most and len(self.open()) >= most:
                raise BusyError(f"the queue is full, with {most} requests running or waiting; try again later")
            self._open[sequence] = None
            self._arrivals.put(sequence)

    def take(self, wait: bool) -> list[Sequence] | None:
        """What has arrived; or None, once the engine should end."""
        arrivals: list[Sequence] = []
        while (wait and not arrivals) or not self._arrivals.empty():
            if (sequence := self._arrivals.get()) is None:
                return None
            arrivals.append(sequence)
        return arrivals

    def remove(self, sequence: Sequence) -> None:
        del self._open[sequence]

    def close(self) -> None:
        self._arrivals.put(None)

    def stop(self, reason: str) -> None:
        """Ends every open sequence with an error."""
        with self._door:
            self.stopped = self.stopped or reason
            ended, self._open = self._open, {}
        for sequence in list(ended):
            sequence.deliver(UnavailableError(self.stopped))
