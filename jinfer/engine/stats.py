"""What the engine has done and is doing, for monitoring."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from jinfer.engine.sequence import Sequence
from jinfer.options.sampling import Sampling


@dataclass(frozen=True)
class SlotStats:
    """A request that has a slot."""

    id: int
    sampling: Sampling
    prompt_tokens: int
    predicted_tokens: int


@dataclass
class Counters:
    """Totals since the engine's start. A step's time is divided among its tokens."""

    prompt_tokens: int = 0  # only those that were computed
    cached_tokens: int = 0
    prompt_seconds: float = 0.0
    predicted_tokens: int = 0
    predicted_seconds: float = 0.0
    steps: int = 0
    busy_slots: int = 0  # summed over the steps
    longest_sequence: int = 0
    drafts: int = 0  # one for each sequence in each step that verified a draft of it
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: tuple[int, ...] = ()  # entry i counts the drafts whose token i was accepted

    def reset(self) -> None:
        vars(self).update(vars(Counters()))

    def count_draft(self, length: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += length
        self.accepted_tokens += accepted
        counts = itertools.zip_longest(self.accepted_by_position, [1] * accepted, fillvalue=0)
        self.accepted_by_position = tuple(map(sum, counts))


@dataclass
class Statistics(Counters):
    """A copy of the counters and of the slots' state, which the engine does not change."""

    slots: tuple[SlotStats | None, ...] = ()
    queued: int = 0
    pages_in_use: int = 0  # by running requests; the prefix cache may hold the rest

    @property
    def running(self) -> int:
        return sum(slot is not None for slot in self.slots)


def take_statistics(counters: Counters, sequences: Iterable[Sequence], slot_count: int) -> Statistics:
    """Copies the statistics. The engine's thread may be changing the `sequences`, so each field is read once."""
    slots: list[SlotStats | None] = [None] * slot_count
    queued = 0
    pages: set[int] = set()
    for sequence in sequences:
        slot = sequence.slot
        if slot < 0:
            queued += 1
            continue
        prompt = len(sequence.request.prompt)
        slots[slot] = SlotStats(sequence.id, sequence.sampling, prompt, len(sequence.tokens) - prompt)
        pages.update(sequence.page_table.page_ids)
    return Statistics(**vars(counters), slots=tuple(slots), queued=queued, pages_in_use=len(pages))
