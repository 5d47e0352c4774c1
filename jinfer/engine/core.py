"""One step of the engine: schedule a batch, dispatch it to the executor, and give its results to the scheduler.

A batch is in flight from its dispatch until the host reads its tokens. With a `Plan.lag` of 0, each batch is read
before the next is dispatched. With a lag of 1 (overlap scheduling), the next is dispatched first, and takes its tokens
and positions from the device's token buffer, so the device never waits for the host. Chunks of a prefill need no
sampled tokens, so enough of them are in flight to keep every pipeline stage busy.
"""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from jinfer.engine.masks import MaskWorkers
from jinfer.engine.request import Logits
from jinfer.engine.scheduler import STALL_SECONDS, Events, ScheduledTokens, Scheduler
from jinfer.engine.sequence import Sequence, Status
from jinfer.engine.stats import Counters
from jinfer.errors import JinferError
from jinfer.executor.executor import BatchOutput, Drafts, Executor, ForwardOutput
from jinfer.executor.inputs import Mask, SequenceView
from jinfer.executor.model_runner import StepTrace
from jinfer.kv_cache.allocator import CacheAllocator, HostSwap
from jinfer.kv_cache.prefix_cache import PrefixCache
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.planner.plan import Plan


class InflightBatch(NamedTuple):
    """A batch that has been dispatched, and whose results the host has not read."""

    work: list[ScheduledTokens]
    output: BatchOutput
    began: float
    is_decoding: bool  # it has no prefill, and so may have drafts


class EngineCore:
    """Joins a scheduler to an executor. Only the engine's thread may call it.

    `on_exit` hears of each sequence that has left the scheduler, before that gets its last event.
    """

    def __init__(self, executor: Executor, plan: Plan, counters: Counters, on_exit: Callable[[Sequence], None]) -> None:
        self.executor = executor
        cache = _make_prefix_cache(executor, plan)
        self.scheduler = Scheduler(plan.parallel, plan.step_tokens, cache, executor.end_ids, counters)
        self.masks = MaskWorkers()
        self.check_files: Callable[[], None] = lambda: None  # raises if the weights have changed under a step
        self._lag = plan.lag
        self._pipeline_depth = plan.pipeline_depth
        self._counters = counters
        self._on_exit = on_exit
        self._inflight: deque[InflightBatch] = deque()
        self._late_logits: dict[Sequence, np.ndarray] = {}  # each waits for its late mask
        self._last_read = 0.0  # when the last batch was read

    @property
    def is_idle(self) -> bool:
        return not (self._inflight or self.scheduler.running or self.scheduler.waiting)

    def add(self, *sequences: Sequence) -> None:
        self.scheduler.add(*sequences)
        self._report_exits()

    def step(self) -> None:
        """Dispatches one batch, and reads the results of those that need not stay in flight.

        A request is admitted and scheduled here. `_dispatch` runs its forward pass and samples, `_read` gives its
        tokens to `Scheduler.update`, and `_release` frees its pages.
        """
        if self.masks.late:
            self._sample_late()
        self._encode_images()
        if self._inflight and self.executor.drafter_needs_tokens(self.scheduler.running):
            self.read_batches()
        self._release_sequences()
        self._admit_sequences()
        blocked = {*self.executor.awaiting_images(self.scheduler.running), *self.masks.late}
        work = self.scheduler.schedule(blocked)
        if work:
            self._inflight.append(self._dispatch(work))
            is_sampling = any(batch.output.sampled for batch in self._inflight)
            self.read_batches(leave=self._lag if is_sampling else self._pipeline_depth)
        elif self._inflight:
            self.read_batches()
        else:
            self.masks.wait_for_late()

    def read_batches(self, leave: int = 0) -> None:
        """Waits for the oldest batches in flight and records their results, until `leave` are left."""
        while len(self._inflight) > leave:
            self._read(self._inflight[0])
            self._inflight.popleft()  # only now, since a failure is traced through the batches in flight

    def drain(self) -> None:
        """Ends every sequence without an event, and caches what it has computed."""
        self.read_batches()
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            sequence.cancelled = True
        self.add()
        self._release_sequences()
        self.executor.wait()

    def traces(self) -> list[StepTrace]:
        """Returns the traces of the batches in flight, the oldest first. Any thread may call it."""
        return [*(batch.output.trace for batch in self._inflight.copy()), self.executor.runner.trace]

    def _encode_images(self) -> None:
        if self.executor.awaiting_images(self.scheduler.running):
            self.read_batches()
            began = time.perf_counter()
            self.executor.encode_images(self.scheduler.running, STALL_SECONDS)
            self._counters.prompt_seconds += time.perf_counter() - began

    def _release_sequences(self) -> None:
        """Frees the slots and pages of the cancelled and the preempted, once no batch is in flight."""
        while sequence := self.scheduler.next_to_release():
            if self._inflight:
                self.read_batches()
            else:
                self._release(sequence)

    def _admit_sequences(self) -> None:
        for sequence in self.scheduler.admit():
            self.executor.start(sequence)
            if not sequence.preemptions:
                sequence.deliver(sequence.prefill_event(sequence.computed))
        self._report_exits()

    def _dispatch(self, work: list[ScheduledTokens]) -> InflightBatch:
        """Starts the drafters, the forward pass and the sampler on the devices."""
        began = time.perf_counter()
        is_decoding = all(chunk.sequence.is_decoding for chunk in work)
        drafts = self._draft(work) if is_decoding else {}
        if drafts:
            work = [_with_drafts(chunk, drafts) for chunk in work]
        constrained = [chunk.sequence for chunk in work if _needs_mask(chunk)]
        if not self._lag:  # the forward pass may run on this thread, and every token is known already
            self._submit_masks(constrained, drafts)
        forward = self.executor.forward(work, drafts, is_decoding)
        needs_readback = any(sequence.needs_readback and sequence.unread for sequence in forward.sample_rows)
        self.scheduler.advance(work)
        if needs_readback:
            self.read_batches()
        if self._lag:
            constrained = [sequence for sequence in constrained if sequence.is_running]
            self._submit_masks(constrained, drafts)
        output = self.executor.sample(forward, self._collect_masks(constrained, forward))
        for chunk in work:
            if self.scheduler.should_publish(chunk):
                self.executor.sync_drafters(chunk.sequence)
                self.scheduler.publish(chunk)
        return InflightBatch(work, output, began, is_decoding)

    def _draft(self, work: list[ScheduledTokens]) -> Drafts:
        """Makes those of the proposed drafts for which the KV cache has room."""
        sequences = [chunk.sequence for chunk in work]
        proposed = self.executor.propose(sequences)
        if not proposed:
            return {}
        fitting: Drafts = {}
        for sequence in sequences:
            if sequence not in proposed or self.masks.is_slow(sequence):
                continue
            if self.scheduler.reserve(sequence, len(proposed[sequence].tokens)):
                fitting[sequence] = proposed[sequence]
        return self.executor.draft(fitting)

    def _submit_masks(self, sequences: list[Sequence], drafts: Drafts) -> None:
        for sequence in sequences:
            self.masks.submit(sequence, drafts[sequence].read() if sequence in drafts else [])

    def _collect_masks(self, sequences: list[Sequence], forward: ForwardOutput) -> dict[SequenceView, list[Mask]]:
        """Waits for the grammar masks of a step. A sequence whose mask is late gets none, and so is not sampled."""
        if not sequences:
            return {}
        jobs = self.masks.collect(sequences, forward.is_computing, is_alone=len(self.scheduler.running) == 1)
        masks: dict[SequenceView, list[Mask]] = {}
        for sequence in sequences:
            if sequence in jobs:
                masks[sequence] = self._masks_or_abort(sequence, jobs[sequence])
                continue
            masks[sequence] = []
            # A pass with a draft leaves no trace, and is run again. One without has moved the recurrent state.
            has_draft = sequence in forward.drafts
            self.scheduler.postpone(sequence, recompute=has_draft)
            if not has_draft:
                self._late_logits[sequence] = forward.copy_logits(sequence)
        return masks

    def _sample_late(self) -> None:
        """Samples a token from the saved logits of each sequence whose late mask has become ready."""
        for sequence, job in self.masks.take_late().items():
            logits = self._late_logits.pop(sequence, None)
            if logits is None:
                continue
            self.read_batches()
            masks = self._masks_or_abort(sequence, job)
            if masks:
                work = [ScheduledTokens(sequence, sequence.computed, sequence.computed)]
                self.scheduler.advance(work)
                sampled = self.executor.sample_copied(sequence, logits, masks[0])
                self._deliver(self.scheduler.update(work, {sequence: sampled}))

    def _masks_or_abort(self, sequence: Sequence, job: Future[list[Mask]]) -> list[Mask]:
        error = job.exception()
        if isinstance(error, JinferError):
            self._deliver(self.scheduler.abort(sequence, error))
            return []
        return job.result()

    def _read(self, batch: InflightBatch) -> None:
        """Waits for a batch, gives its results to the scheduler, and delivers the events."""
        sampled = self.executor.read(batch.output)
        self.check_files()
        began = max(batch.began, self._last_read)
        self._last_read = time.perf_counter()
        seconds = self._last_read - began
        self.scheduler.record_time(batch.work, seconds, batch.is_decoding)
        if batch.is_decoding:
            self.executor.record_time(len(batch.work), batch.output.drafts, seconds)
        else:
            self._deliver_prompt_logits(batch)
        self._deliver(self.scheduler.update(batch.work, sampled))

    def _deliver_prompt_logits(self, batch: InflightBatch) -> None:
        first_row = 0
        for chunk in batch.work:
            sequence, start, end = chunk
            if sequence.is_running and chunk.is_prompt:
                positions = range(max(start, sequence.logits_sent), end)
                for logits in self.executor.prompt_logits(batch.output, positions, row_offset=first_row - start):
                    sequence.deliver(Logits(logits))
            first_row += end - start

    def _deliver(self, events: Events) -> None:
        """Sends events. A finished sequence is released first, so whoever gets its last event finds it cached."""
        for sequence, event in events:
            if sequence.status is Status.FINISHED and sequence.slot >= 0:
                self._release(sequence)
            sequence.deliver(event)

    def _release(self, sequence: Sequence) -> None:
        if sequence.uses_cache:
            self.executor.sync_drafters(sequence)
        self.scheduler.release(sequence)
        self._late_logits.pop(sequence, None)
        self._report_exits()

    def _report_exits(self) -> None:
        for sequence in self.scheduler.take_finished():
            if sequence.request.grammar:
                self.masks.remove(sequence)
            self._on_exit(sequence)


def _needs_mask(chunk: ScheduledTokens) -> bool:
    sequence = chunk.sequence
    return sequence.request.grammar is not None and sequence.length <= chunk.end < sequence.max_length


def _with_drafts(chunk: ScheduledTokens, drafts: Drafts) -> ScheduledTokens:
    draft = drafts.get(chunk.sequence)
    return chunk._replace(end=chunk.end + len(draft.tokens)) if draft else chunk


def _make_prefix_cache(executor: Executor, plan: Plan) -> PrefixCache:
    swap = HostSwap(plan.cache_ram_bytes)
    pages = CacheAllocator(range(plan.pages), executor.page_storage, swap)
    snapshots = None
    if plan.state_bytes:
        snapshots = CacheAllocator(range(plan.parallel, plan.state_slots), executor.state_storage, swap)
    return PrefixCache(PAGE_TOKENS, pages, snapshots)
