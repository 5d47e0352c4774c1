"""The way from other threads into the engine's."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jinfer.engine.sequence import Sequence
from jinfer.errors import BusyError, UnavailableError


@dataclass(eq=False)
class Call:
    """A function for the engine's thread. Its result, or an error, is delivered; only the first counts."""

    function: Callable[[], Any]
    _outcomes: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)

    def deliver(self, outcome: Any) -> None:
        self._outcomes.put(outcome)

    def result(self) -> Any:
        if isinstance(outcome := self._outcomes.get(), Exception):
            raise outcome
        return outcome


Arrival = Sequence | Call


class InputQueue:
    """It knows every open sequence and call, wherever that is in the engine."""

    def __init__(self) -> None:
        self.stopped: str | None = None
        self._arrivals: queue.SimpleQueue[Arrival | None] = queue.SimpleQueue()
        self._open: dict[Arrival, None] = {}
        self._door = threading.Lock()  # nothing enters once `stopped` is set

    def open(self) -> list[Sequence]:
        return [each for each in list(self._open) if isinstance(each, Sequence) and not each.cancelled]

    def put(self, arrival: Arrival, most: int | None = None) -> None:
        """Refuses it if `most` sequences are open."""
        with self._door:
            if self.stopped:
                raise UnavailableError(self.stopped)
            if most is not None and len(self._open) >= most and len(self.open()) >= most:
                raise BusyError(f"the queue is full, with {most} requests running or waiting; try again later")
            self._open[arrival] = None
            self._arrivals.put(arrival)

    def take(self, seconds: float | None) -> list[Arrival] | None:
        """What has arrived, after waiting up to so long for the first; or None, once the engine should end."""
        arrivals: list[Arrival] = []
        while (seconds != 0 and not arrivals) or not self._arrivals.empty():
            try:
                arrival = self._arrivals.get(timeout=seconds)
            except queue.Empty:
                break
            if arrival is None:
                return None
            arrivals.append(arrival)
        return None if self.stopped else arrivals

    def remove(self, arrival: Arrival) -> None:
        self._open.pop(arrival, None)

    def end(self, arrival: Arrival, outcome: Any) -> None:
        self.remove(arrival)
        arrival.deliver(outcome)

    def close(self) -> None:
        self._arrivals.put(None)

    def stop(self, reason: str) -> None:
        """Ends all that is open with an error."""
        with self._door:
            self.stopped = self.stopped or reason
            ended, self._open = self._open, {}
        self.close()
        for arrival in list(ended):
            arrival.deliver(UnavailableError(self.stopped))
