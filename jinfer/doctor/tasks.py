"""What the examination asks of its program."""

from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    test: str
    devices: Sequence[str]
    started: Sequence[str]  # all devices of its process, in which JAX can start only once
    seconds: float = 0  # for all tests of a device
    memory: int | None = None  # the most bytes to fill
