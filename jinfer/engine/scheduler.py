"""Decides which tokens of which sequences the next step computes."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jinfer.cache.prefix import Hit, Lease, PrefixCache
from jinfer.engine.request import Event, Request


@dataclass(eq=False)
class Sequence:
    """A request inside the engine. Other threads may only set `cancelled`."""

    request: Request
    deliver: Callable[[Event], object]
    tokens: list[int]
    marks: set[int] = field(default_factory=set)  # positions at which recurrent state is worth keeping
    landmarks: list[int] = field(default_factory=list)  # those of them that the next turn needs, in order
    computed: int = 0  # tokens that the pool and the state have taken in
    reported: int = 0  # prompt tokens whose logits have been sent, or are not wanted
    cached: int | None = None  # prompt tokens that the cache had at the start
    lease: Lease = field(default_factory=Lease)
    slot: int = -1
    started: float | None = None
    cancelled: bool = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def shares(self) -> bool:
        return self.request.sampling.cache_prompt


class Work(NamedTuple):
    """The tokens of `sequence` from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    """First come, first served, with the sequences that are decoding ahead of any prefill.

    When the pool runs out, the newest sequence gives its pages back, and later resumes from what the cache has kept.
    The oldest always goes on, so a sequence that fits the pool alone always finishes.
    """

    def __init__(
        self, slots: int, step_tokens: int, cache: PrefixCache, on_admission: Callable[[Sequence], None]
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.cache, self.free_slots = cache, list(range(slots))[::-1]
        self._step_tokens, self._on_admission = step_tokens, on_admission
        self._starved: Sequence | None = None  # it found too few pages, and none have come back since

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def next_step(self) -> list[Work]:
        """There is no work only if no sequence is left."""
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self.release(sequence)
        self._grow()
        while self.waiting and (self.waiting[0].cancelled or self._admit(self.waiting[0])):
            self.waiting.popleft()
        step, budget = [], self._step_tokens
        for sequence in sorted(self.running, key=lambda sequence: sequence.pending > 1):
            start = sequence.computed
            end = min(len(sequence.tokens), start + budget, *(mark for mark in sequence.marks if mark > start))
            if end > start:
                step.append(Work(sequence, start, end))
                budget -= end - start
        return step

    def complete(self, step: list[Work]) -> None:
        """Records that the step has been given to the device."""
        for sequence, _, end in step:
            sequence.computed = end
            if sequence.shares:
                self.cache.publish(sequence.lease, sequence.tokens, end)
                if end in sequence.marks:
                    self._snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence.shares and sequence.computed:
            self._snapshot(sequence)
        self.cache.close(sequence.lease)
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        sequence.lease, sequence.slot, sequence.computed, self._starved = Lease(), -1, 0, None

    def _snapshot(self, sequence: Sequence) -> None:
        """The sequence's own landmarks are the last that this may displace."""
        passed = [mark for mark in sequence.landmarks if mark < sequence.computed]
        self.cache.refresh(sequence.lease, sequence.tokens, passed)
        self.cache.snapshot(sequence.lease, sequence.tokens, sequence.computed, sequence.slot)

    def _grow(self) -> None:
        index = 0
        while index < len(self.running):
            if self.cache.grow(self.running[index].lease, len(self.running[index].tokens)):
                index += 1
            else:
                self.waiting.appendleft(self.running[-1])
                self.release(self.running[-1])

    def _admit(self, sequence: Sequence) -> bool:
        if not self.free_slots or sequence is self._starved:
            return False
        hit = Hit()
        if sequence.shares:
            unreported = sequence.reported < len(sequence.request.prompt)
            reusable = sequence.tokens[: sequence.reported if unreported else -1]
            if any(self._will_compute(other, reusable) for other in self.running):
                return False
            hit = self.cache.find(reusable)
        if (lease := self.cache.open(hit, len(sequence.tokens), self.free_slots[-1])) is None:
            self._starved = sequence
            return False
        if hit.shared >= hit.length + self.cache.page_tokens:  # two prompts part here, so a third may
            sequence.marks.add(hit.shared)
        sequence.lease, sequence.slot, sequence.computed = lease, self.free_slots.pop(), hit.length
        sequence.cached = hit.length if sequence.cached is None else sequence.cached
        self.running.append(sequence)
        self._on_admission(sequence)
        return True

    @staticmethod
    def _will_compute(other: Sequence, tokens: list[int]) -> bool:
        """Whether a running prefill is about to put more of `tokens` in the cache, which is worth waiting for."""
        next_end = other.computed + 1
        return other.shares and other.pending > 1 and other.tokens[:next_end] == tokens[:next_end]
