"""Decides which tokens of which sequences the next step computes."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from jinfer.engine.sequence import Sequence
from jinfer.kv_cache.disk.tasks import DiskTask
from jinfer.kv_cache.prefix import PageTable, PrefixCache, PrefixMatch

STALL_SECONDS = 0.25  # the aim for a step in which some decode and others prefill
LEAST_SHARE = 32  # the tokens of prefill that such a step may always take


class ScheduledTokens(NamedTuple):
    """The tokens of `sequence` from `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int


class Scheduler:
    """Slots go first come, first served. A step takes a token from each sequence that decodes, and the prefills share
    the rest equally.

    When the pool runs out, the newest sequence gives its pages back, and later resumes from what the cache has kept.
    The oldest always goes on, so a sequence that fits the pool alone always finishes.

    A sequence waits in the queue while `recall`'s task brings more of it into the cache. Others may pass it meanwhile,
    if they leave it a slot and its pages.
    """

    def __init__(
        self,
        slots: int,
        step_tokens: int,
        cache: PrefixCache,
        on_admission: Callable[[Sequence], None],
        on_exit: Callable[[Sequence], None],
        before_caching: Callable[[Sequence, int], None],
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.cache, self.free_slots = cache, list(range(slots))[::-1]
        self._slots, self._step_tokens, self._share = slots, step_tokens, LEAST_SHARE
        self._on_admission, self._on_exit, self._before_caching = on_admission, on_exit, before_caching
        self._starved: Sequence | None = None  # it found too few pages, and none have come back since
        self._redrawing: list[Sequence] = []  # steps that are under way still have rows of theirs
        self._recalls: dict[Sequence, DiskTask[None]] = {}  # until each is admitted; they work one after the other
        self.recall: Callable[[list[int], PrefixMatch], DiskTask[None] | None] = lambda tokens, hit: None
        self.on_release: Callable[[Sequence], None] = lambda sequence: None

    def add(self, *sequences: Sequence) -> None:
        """Also drops the cancelled from the queue, which could otherwise grow without end while no slot comes free."""
        for sequence in [sequence for sequence in self.waiting if sequence.cancelled]:
            self._drop(sequence)
        self.waiting += sequences

    def next_step(self, unsettled: bool = False) -> list[ScheduledTokens]:
        """There is no work only if all that are left are blocked, or if the tokens of an `unsettled` step are needed.

        Nobody loses a slot while a step is unsettled, since the tokens must be known to which the state belongs.
        """
        if self._redrawing and unsettled:
            return []
        while self._redrawing:
            self._redrawing.pop().unread = 0
        for sequence in [sequence for sequence in self.running if sequence.cancelled]:
            if unsettled:
                return []
            self.finish(sequence)
        while not all(self.cache.grow(sequence.page_table, sequence.length) for sequence in self.running):
            if unsettled:
                return []
            self.waiting.appendleft(self.running[-1])
            self.release(self.running[-1])
        self._go_on_recalling()
        self._fill_slots()
        return self._share_out()

    def make_room(self, sequence: Sequence, drafts: int) -> bool:
        """Finds pages for drafts, but takes none from another sequence."""
        return self.cache.grow(sequence.page_table, sequence.length + drafts)

    def complete(self, step: list[ScheduledTokens]) -> None:
        """Records that the step has been given to the device. What lies past a sequence's length is drafts."""
        for sequence, _, end in step:
            sequence.computed, sequence.unread = end, sequence.unread + max(0, end + 1 - sequence.length)

    def publish(self, step: list[ScheduledTokens]) -> None:
        """Caches what the step has prefilled. A reply is cached when it gives up its slot."""
        for sequence, _, end in step:
            is_prefill = end <= len(sequence.request.prompt) or end < len(sequence.tokens)
            if is_prefill and sequence.shares and sequence.slot >= 0:
                self._cache(sequence, snapshot=end in sequence.marks)

    def timed(self, step: list[ScheduledTokens], seconds: float) -> None:
        """Learns how much prefill the device does in STALL_SECONDS."""
        if (tokens := sum(end - start for _, start, end in step if end - start > 1)) >= LEAST_SHARE:
            self._share = max(LEAST_SHARE, int(tokens * STALL_SECONDS / seconds))

    def finish(self, sequence: Sequence) -> None:
        self.release(sequence)
        self._on_exit(sequence)

    def redraw(self, sequence: Sequence) -> None:
        """Drops the end token that was drawn for it. It resumes first, from the cache, as after a preemption."""
        self.release(sequence)
        self.waiting.appendleft(sequence)
        self._redrawing.append(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence.shares and sequence.computed:
            self._cache(sequence, snapshot=True)
        self.on_release(sequence)
        self.cache.close(sequence.page_table)
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        sequence.page_table, sequence.slot, sequence.computed, self._starved = PageTable(), -1, 0, None

    def _share_out(self) -> list[ScheduledTokens]:
        ready = sorted((s for s in self.running if s.pending > 0 and not s.is_blocked), key=lambda s: s.pending)
        decoding = sum(sequence.pending == 1 for sequence in ready)
        step, budget = [], min(self._step_tokens, decoding + self._share) if decoding else self._step_tokens
        for index, sequence in enumerate(ready):
            start, share = sequence.computed, -(-budget // (len(ready) - index))
            end = min(sequence.length, start + share, *(mark for mark in sequence.marks if mark > start))
            if end > start:
                step.append(ScheduledTokens(sequence, start, end))
                budget -= end - start
        return step

    def _cache(self, sequence: Sequence, snapshot: bool) -> None:
        """The sequence's own turn boundaries are the last that a snapshot may displace."""
        self._before_caching(sequence, sequence.computed)
        self.cache.publish(sequence.page_table, sequence.keys, sequence.computed)
        if snapshot:
            passed = [mark for mark in sequence.turn_boundaries if mark < sequence.computed]
            self.cache.refresh(sequence.page_table, sequence.keys, passed)
            self.cache.snapshot(sequence.page_table, sequence.keys, sequence.computed, sequence.slot)

    def _drop(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._recalls.pop(sequence, None)
        self._on_exit(sequence)

    def _go_on_recalling(self) -> None:
        """Beside decoding, it never waits for the disk."""
        if task := next((task for task in self._recalls.values() if not task.is_done), None):
            task.work(0 if any(sequence.is_replying for sequence in self.running) else STALL_SECONDS)

    def _fill_slots(self) -> None:
        """A few sequences that wait for another's prefill may be passed, but not one that waits for pages."""
        passed, promised = 0, list[int]()  # the lengths of those that wait for the disk
        while len(self.free_slots) > len(promised) and passed < min(len(self.waiting), 2 * self._slots):
            sequence = self.waiting[passed]
            if sequence.cancelled:
                self._drop(sequence)
            elif sequence is self._starved:
                return
            elif sequence in self._recalls and not self._recalls[sequence].is_done:
                passed, promised = passed + 1, [*promised, len(sequence.tokens)]
            elif any(self._will_compute(other, sequence) for other in self.running):
                passed += 1
            elif not self._admit(sequence, sum(promised)):
                self._starved = None if promised else sequence
                return

    def _admit(self, sequence: Sequence, promised: int) -> bool:
        """Or starts to recall it. False if it does not fit beside so many `promised` tokens."""
        hit = self.cache.find(reusable := sequence.keys[: _reusable(sequence)])
        is_recalled = self._recalls.pop(sequence, None)
        if not self.cache.fits(hit, len(sequence.tokens) + promised):
            return False
        if not is_recalled and (task := self.recall(reusable, hit)):
            self._recalls[sequence] = task
            return True
        page_table = self.cache.open(hit, len(sequence.tokens), self.free_slots[-1])
        if hit.shared >= hit.length + self.cache.page_tokens:  # two prompts part here, so a third may
            sequence.marks.add(hit.shared)
        sequence.page_table, sequence.slot, sequence.computed = page_table, self.free_slots.pop(), hit.length
        sequence.cached = hit.length if sequence.cached is None else sequence.cached
        self.running.append(sequence)
        self.waiting.remove(sequence)
        self._on_admission(sequence)
        return True

    @staticmethod
    def _will_compute(other: Sequence, sequence: Sequence) -> bool:
        """Whether a running prefill is about to put more of the sequence in the cache, which is worth waiting for."""
        end = other.computed + 1
        is_useful = other.shares and other.pending > 1 and end <= _reusable(sequence)
        return is_useful and other.keys[:end] == sequence.keys[:end]


def _reusable(sequence: Sequence) -> int:
    """The tokens that may come from the cache: none whose logits are wanted."""
    if not sequence.shares:
        return 0
    return sequence.reported if sequence.reported < len(sequence.request.prompt) else len(sequence.tokens) - 1
