"""Decides which tokens of which sequences the next step computes."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jinfer.cache.pages import FreePages
from jinfer.engine.request import Event, Request


@dataclass(eq=False)
class Sequence:
    """A request inside the engine. Other threads may only set `cancelled`."""

    request: Request
    deliver: Callable[[Event], object]
    tokens: list[int]
    computed: int = 0  # tokens whose keys and values are in the pool
    furthest: int = 0  # the most that `computed` has been
    pages: list[int] = field(default_factory=list)
    slot: int = -1
    started: float | None = None
    cancelled: bool = False


class Work(NamedTuple):
    """The tokens of `sequence` from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    """First come, first served, with the sequences that are decoding ahead of any prefill.

    When the pool runs out, the newest sequence gives its pages back and later computes its tokens again.
    The oldest always goes on, so a sequence that fits the pool alone always finishes.
    """

    def __init__(self, slots: int, pages: int, page_tokens: int, step_tokens: int) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.free_pages = FreePages(pages)
        self.free_slots = list(range(slots))
        self._page_tokens, self._step_tokens = page_tokens, step_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def next_step(self) -> list[Work]:
        """Counts the work that it gives as computed. There is none only if no sequence is left."""
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            self.release(sequence)
        self._grow()
        self._admit()
        step, budget = [], self._step_tokens
        for sequence in sorted(self.running, key=lambda sequence: len(sequence.tokens) - sequence.computed > 1):
            if count := min(budget, len(sequence.tokens) - sequence.computed):
                step.append(Work(sequence, sequence.computed, sequence.computed + count))
                sequence.computed += count
                budget -= count
        return step

    def release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.free_pages.give_back(sequence.pages)
        self.free_slots.append(sequence.slot)
        sequence.pages, sequence.slot, sequence.computed = [], -1, 0

    def _lacks(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._page_tokens) - len(sequence.pages)

    def _grow(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self._lacks(sequence) <= len(self.free_pages):
                sequence.pages += self.free_pages.take(self._lacks(sequence))
                index += 1
            else:
                self.waiting.appendleft(self.running[-1])
                self.release(self.running[-1])

    def _admit(self) -> None:
        while self.waiting and self.free_slots:
            if not self.waiting[0].cancelled and self._lacks(self.waiting[0]) > len(self.free_pages):
                break
            sequence = self.waiting.popleft()
            if not sequence.cancelled:
                sequence.pages, sequence.slot = self.free_pages.take(self._lacks(sequence)), self.free_slots.pop()
                self.running.append(sequence)
