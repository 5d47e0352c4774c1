"""The scheduler: it gives sequences their slots and KV cache pages, and chooses the tokens of each step.

It is the only code that changes a `Sequence`. It imports no JAX and runs nothing: `EngineCore.step` calls it.
"""

import dataclasses
import time
from collections import deque
from collections.abc import Collection, Container, Mapping
from typing import NamedTuple, Protocol

from jinfer.engine.request import Event, FinishReason
from jinfer.engine.sequence import Sequence, Status
from jinfer.engine.stats import Counters
from jinfer.errors import JinferError, RequestError
from jinfer.executor.inputs import SequenceView
from jinfer.executor.outputs import Logprob, NotFiniteError, SampledTokens, SampleFailure
from jinfer.kv_cache.disk.tasks import DiskTask
from jinfer.kv_cache.prefix_cache import PageTable, PrefixCache, PrefixMatch

STALL_SECONDS = 0.25  # the target time of a step in which some sequences decode and others prefill
MIN_PREFILL_TOKENS = 32  # such a step may always prefill so many

Events = list[tuple[Sequence, Event]]


class ScheduledTokens(NamedTuple):
    """The tokens of `sequence` from `start` up to `end`, which one step computes."""

    sequence: Sequence
    start: int
    end: int

    @property
    def is_prompt(self) -> bool:
        """Whether these are prompt tokens of a sequence that has no reply yet."""
        return self.start < len(self.sequence.request.prompt) == len(self.sequence.tokens)


class DiskStore(Protocol):
    """The part of the prefix cache that is on disk."""

    def prefetch(self, keys: list[int], match: PrefixMatch) -> DiskTask[None] | None:
        """Returns a task that loads more of `keys` into the prefix cache, if the disk has more than `match`."""

    def remember(self, sequence: Sequence) -> None:
        """Notes which conversation ran in a slot that is being released."""


class Scheduler:
    """Continuous batching with chunked prefill. Sequences are admitted first come, first served.

    When the KV cache is full, the newest sequence is preempted, and later resumes from what the prefix cache has kept.
    The oldest always goes on, so a sequence that fits the cache alone always finishes.

    A sequence stays in the queue while its prefix is loaded from disk. Others may pass it meanwhile, if they leave it a
    slot and its pages.
    """

    def __init__(
        self, slots: int, token_budget: int, cache: PrefixCache, end_ids: Collection[int], counters: Counters
    ) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # all that have a slot, the oldest first
        self.free_slots = list(reversed(range(slots)))
        self.cache = cache
        self.disk: DiskStore | None = None
        self._slots = slots
        self._token_budget = token_budget
        self._prefill_budget = MIN_PREFILL_TOKENS  # of a step in which some decode
        self._end_ids = end_ids
        self._counters = counters
        self._finished: list[Sequence] = []
        self._starved: Sequence | None = None  # it found too few pages, and none have been freed since
        self._prefetches: dict[Sequence, DiskTask[None]] = {}  # kept until admission; they run one after the other

    def add(self, *sequences: Sequence) -> None:
        """Queues sequences. It drops the cancelled ones, or a queue that does not move could grow without end."""
        for sequence in [sequence for sequence in self.waiting if sequence.cancelled]:
            self._drop(sequence)
        self.waiting += sequences

    def take_finished(self) -> list[Sequence]:
        """Returns the sequences that have left the scheduler since the last call."""
        finished = self._finished
        self._finished = []
        return finished

    def next_to_release(self) -> Sequence | None:
        """Returns a sequence that must give up its slot, since it has stopped or since the KV cache is full.

        When it returns None, each running sequence has the pages for its next token.
        """
        for sequence in self.running:
            if sequence.cancelled or not sequence.is_running:
                return sequence
        for sequence in self.running:
            if not self.cache.extend(sequence.page_table, sequence.length):
                return self.running[-1]
        return None

    def release(self, sequence: Sequence) -> None:
        """Frees a sequence's pages and slot, after caching what it has computed. An unfinished one is queued again.

        Only a finished sequence may be released while a batch is in flight. For the others, the tokens to which the
        recurrent state belongs are not yet known.
        """
        if sequence.uses_cache and sequence.computed:
            self._cache_prefix(sequence, snapshot=True)
        if self.disk:
            self.disk.remember(sequence)
        self.cache.free(sequence.page_table)
        self.running.remove(sequence)
        self.free_slots.append(sequence.slot)
        self._starved = None
        sequence.page_table = PageTable()
        sequence.slot = -1
        sequence.computed = 0
        sequence.unread = 0
        if sequence.cancelled or sequence.status is Status.FINISHED:
            sequence.status = Status.FINISHED
            self._finished.append(sequence)
        else:
            sequence.status = Status.WAITING
            sequence.preemptions += 1
            self.waiting.appendleft(sequence)

    def admit(self) -> list[Sequence]:
        """Gives waiting sequences a slot and pages, starting from their longest cached prefix, and returns them.

        A few that wait for the disk or for another's prefill may be passed, but not one that waits for pages.
        """
        if not self.waiting:
            return []
        self._continue_prefetching()
        already_running = len(self.running)
        passed = 0
        prefetching: list[int] = []  # the lengths of those that were passed and wait for the disk
        while len(self.free_slots) > len(prefetching) and passed < min(len(self.waiting), 2 * self._slots):
            sequence = self.waiting[passed]
            if sequence.cancelled:
                self._drop(sequence)
            elif sequence is self._starved:
                break
            elif sequence in self._prefetches and not self._prefetches[sequence].is_done:
                passed += 1
                prefetching.append(len(sequence.tokens))
            elif any(_will_compute_prefix(other, sequence) for other in self.running):
                passed += 1
            elif not self._admit_or_prefetch(sequence, reserved=sum(prefetching)):
                self._starved = None if prefetching else sequence
                break
        return self.running[already_running:]

    def schedule(self, blocked: Container[SequenceView] = ()) -> list[ScheduledTokens]:
        """Chooses the tokens of the next step, among the running sequences that are not `blocked`.

        Each sequence that decodes gets one token, and the prefills share the rest of the budget equally. A chunk ends
        where a snapshot of recurrent state is due.
        """
        ready = [sequence for sequence in self.running if sequence.uncomputed > 0 and sequence not in blocked]
        ready.sort(key=lambda sequence: sequence.uncomputed)
        decoding = sum(sequence.uncomputed == 1 for sequence in ready)
        budget = self._token_budget
        if decoding:
            budget = min(budget, decoding + self._prefill_budget)
        work = []
        for index, sequence in enumerate(ready):
            start = sequence.computed
            share = -(-budget // (len(ready) - index))
            snapshots = [position for position in sequence.snapshot_positions if position > start]
            end = min(sequence.length, start + share, *snapshots)
            if end > start:
                work.append(ScheduledTokens(sequence, start, end))
                budget -= end - start
        return work

    def reserve(self, sequence: Sequence, drafts: int) -> bool:
        """Allocates pages for draft tokens, if that needs no preemption."""
        return self.cache.extend(sequence.page_table, sequence.length + drafts)

    def advance(self, work: list[ScheduledTokens]) -> None:
        """Records that `work` has been dispatched. Tokens past a sequence's length are drafts, taken to be accepted."""
        for sequence, _, end in work:
            sampled_rows = max(0, end + 1 - sequence.length)
            sequence.computed = end
            sequence.unread += sampled_rows

    def postpone(self, sequence: Sequence, recompute: bool) -> None:
        """Records that the last step samples nothing for a sequence. It may have to `recompute` its last token."""
        sequence.unread = 0
        sequence.computed = len(sequence.tokens) - 1 if recompute else len(sequence.tokens)

    def should_publish(self, chunk: ScheduledTokens) -> bool:
        """Whether a dispatched chunk is a prefill that goes into the prefix cache. A reply is cached at its release."""
        sequence, _, end = chunk
        is_prefill = end <= len(sequence.request.prompt) or end < len(sequence.tokens)
        return is_prefill and sequence.uses_cache and sequence.is_running

    def publish(self, chunk: ScheduledTokens) -> None:
        """Puts a dispatched prefill in the prefix cache, where other sequences can find it."""
        self._cache_prefix(chunk.sequence, snapshot=chunk.end in chunk.sequence.snapshot_positions)

    def update(self, work: list[ScheduledTokens], sampled: Mapping[SequenceView, SampledTokens]) -> Events:
        """Records the results of a step, and returns the events that they cause.

        The results of a sequence that stopped after the step was dispatched are dropped.
        """
        events: Events = []
        for chunk in work:
            sequence = chunk.sequence
            if not sequence.is_running:
                continue
            if chunk.is_prompt:
                sequence.logits_sent = max(sequence.logits_sent, chunk.end)
                events.append((sequence, sequence.prefill_event(chunk.end)))
            if sequence in sampled:
                events += self._append_tokens(sequence, sampled[sequence])
            elif chunk.end == sequence.max_length:
                sequence.status = Status.FINISHED
                events.append((sequence, sequence.token_event(None, None, "length")))
        return events

    def abort(self, sequence: Sequence, error: JinferError) -> Events:
        """Finishes a running sequence with an error, and returns that event."""
        sequence.computed = 0  # its state may lie anywhere in a run of drafts, so the reply is not cached
        sequence.status = Status.FINISHED
        return [(sequence, error)]

    def record_time(self, work: list[ScheduledTokens], seconds: float, is_decoding: bool) -> None:
        """Counts a step in the statistics, and learns from a prefill how many tokens fit in STALL_SECONDS."""
        total = 0
        prompt = 0
        prefilled = 0
        for sequence, start, end in work:
            total += end - start
            prompt += max(0, min(end, len(sequence.request.prompt)) - start)
            if end - start > 1 and not is_decoding:
                prefilled += end - start
        if prefilled >= MIN_PREFILL_TOKENS:
            self._prefill_budget = max(MIN_PREFILL_TOKENS, int(prefilled * STALL_SECONDS / seconds))
        prompt_share = prompt / total
        self._counters.prompt_tokens += prompt
        self._counters.prompt_seconds += prompt_share * seconds
        self._counters.predicted_seconds += (1 - prompt_share) * seconds
        self._counters.steps += 1
        self._counters.busy_slots += len(work)

    def _admit_or_prefetch(self, sequence: Sequence, reserved: int) -> bool:
        """Admits a sequence, or starts to load its prefix. Returns False if it does not fit beside `reserved`."""
        keys = sequence.keys[: _reusable_tokens(sequence)]
        match = self.cache.match_prefix(keys)
        was_prefetched = self._prefetches.pop(sequence, None) is not None
        if not self.cache.can_allocate(match, len(sequence.tokens) + reserved):
            return False
        if self.disk and not was_prefetched:
            task = self.disk.prefetch(keys, match)
            if task:
                self._prefetches[sequence] = task
                return True
        sequence.page_table = self.cache.allocate(match, len(sequence.tokens), self.free_slots[-1])
        sequence.slot = self.free_slots.pop()
        sequence.computed = match.length
        sequence.status = Status.RUNNING
        if match.shared >= match.length + self.cache.page_tokens:  # two prompts diverge here, so a third may
            sequence.snapshot_positions.add(match.shared)
        if not sequence.preemptions:
            sequence.started = time.perf_counter()
            sequence.cached = match.length
            self._counters.cached_tokens += match.length
        self.running.append(sequence)
        self.waiting.remove(sequence)
        return True

    def _continue_prefetching(self) -> None:
        """Works on the oldest prefetch. While any sequence decodes, it does not wait for the disk."""
        task = next((task for task in self._prefetches.values() if not task.is_done), None)
        if task:
            task.run(0 if any(sequence.is_decoding for sequence in self.running) else STALL_SECONDS)

    def _drop(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self._prefetches.pop(sequence, None)
        sequence.status = Status.FINISHED
        self._finished.append(sequence)

    def _cache_prefix(self, sequence: Sequence, snapshot: bool) -> None:
        """Caches the computed tokens. The snapshots at the sequence's turn boundaries become the last to be evicted."""
        self.cache.insert(sequence.page_table, sequence.keys, sequence.computed)
        if snapshot:
            passed = [position for position in sequence.turn_boundaries if position < sequence.computed]
            self.cache.touch_snapshots(sequence.page_table, sequence.keys, passed)
            self.cache.take_snapshot(sequence.page_table, sequence.keys, sequence.computed, sequence.slot)

    def _append_tokens(self, sequence: Sequence, sampled: SampledTokens) -> Events:
        """Takes back the rejected drafts, and appends the accepted tokens for as long as the sequence runs."""
        sequence.unread -= 1 + sampled.drafted
        sequence.computed -= sampled.drafted - sampled.accepted
        if sampled.drafted:
            sequence.drafted += sampled.drafted
            sequence.accepted += sampled.accepted
            self._counters.count_draft(sampled.drafted, sampled.accepted)
        events: Events = []
        for token, logprob in sampled.tokens:
            events += self._append_token(sequence, token, logprob)
            if not sequence.is_running:
                return events
        if sampled.failure is SampleFailure.NOT_FINITE:
            raise NotFiniteError(f"the logits at position {len(sequence.tokens)} are not finite")
        if sampled.failure is SampleFailure.NONE_ALLOWED:
            sequence.computed = len(sequence.tokens)  # as after an end token
            sequence.status = Status.FINISHED
            events.append((sequence, RequestError("logit_bias or ignore_eos bans every token that may come next")))
        return events

    def _append_token(self, sequence: Sequence, token: int, logprob: Logprob | None) -> Events:
        reason: FinishReason | None = None
        if token in self._end_ids:
            sequence.computed = len(sequence.tokens)  # a step in flight after an end token leaves no trace
            if _resample_end_token(sequence):
                return []
            reason = "stop"
        elif len(sequence.tokens) + 1 == sequence.max_length:
            reason = "length"
        sequence.tokens.append(token)
        self._counters.predicted_tokens += 1
        self._counters.longest_sequence = max(self._counters.longest_sequence, len(sequence.tokens))
        events: Events = [(sequence, sequence.token_event(token, logprob, reason))]
        if reason:
            sequence.status = Status.FINISHED
            return events
        if sequence.breakers:
            sequence.breakers.accept(token)
        if sequence.request.grammar:
            try:
                sequence.request.grammar.accept(token)
            except JinferError as error:
                events += self.abort(sequence, error)
        return events


def _resample_end_token(sequence: Sequence) -> bool:
    """Preempts a sequence whose request refuses to end here. It resumes under the grammar that the request names."""
    request = sequence.request
    if request.on_end_token is None:
        return False
    grammar = request.on_end_token(sequence.tokens[len(request.prompt) :], request.grammar)
    if grammar is None:
        return False
    sequence.request = dataclasses.replace(request, grammar=grammar)
    sequence.status = Status.PREEMPTED
    return True


def _will_compute_prefix(other: Sequence, sequence: Sequence) -> bool:
    """Whether a running prefill is about to cache more of the sequence's prompt, which is worth waiting for."""
    end = other.computed + 1
    is_useful = other.uses_cache and other.uncomputed > 1 and end <= _reusable_tokens(sequence)
    return is_useful and other.keys[:end] == sequence.keys[:end]


def _reusable_tokens(sequence: Sequence) -> int:
    """Counts the tokens that may come from the prefix cache, which are those before the first with wanted logits."""
    if not sequence.uses_cache:
        return 0
    if sequence.logits_sent < len(sequence.request.prompt):
        return sequence.logits_sent
    return len(sequence.tokens) - 1
