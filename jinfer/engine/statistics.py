"""What the engine has done and is doing, for monitoring."""

from dataclasses import dataclass

from jinfer.options.sampling import Sampling


@dataclass(frozen=True)
class Task:
    """A request that has a slot."""

    id: int
    sampling: Sampling
    prompt_tokens: int
    cached_tokens: int
    processed_tokens: int  # of the prompt, the cached ones included
    predicted_tokens: int


@dataclass(frozen=True)
class Statistics:
    """The counters run from the engine's start. A step's time is shared out among its tokens."""

    slots: tuple[Task | None, ...] = ()
    queued: int = 0
    pages_in_use: int = 0  # by running requests; the prefix cache may hold the rest
    prompt_tokens: int = 0  # only those that were computed
    cached_tokens: int = 0
    prompt_seconds: float = 0.0
    predicted_tokens: int = 0
    predicted_seconds: float = 0.0
    steps: int = 0
    busy_slots: int = 0  # summed over the steps
    longest_sequence: int = 0

    @property
    def running(self) -> int:
        return sum(task is not None for task in self.slots)
