"""The task that the runner gives to a worker process."""

from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    test: str
    devices: Sequence[str]
    started: Sequence[str]  # All devices of its process, in which JAX can start only once.
    seconds: float = 0  # The time for all tests of a device together.
    memory: int | None = None  # The most bytes to fill.
