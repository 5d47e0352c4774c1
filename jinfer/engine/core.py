"""A step has two halves: it is dispatched to the device, and it is settled when the host reads its tokens.

With a lag of 0, each step is settled before the next is dispatched. With a lag of 1, the next is dispatched first, and
takes its tokens and positions from the tape, so the device never waits for the host. Until then the host counts every
draft as accepted. Chunks of a prefill need no tokens, so enough of them are under way to keep every stage busy.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.engine.faults import NotFiniteError
from jinfer.engine.results import Results
from jinfer.engine.scheduler import STALL_SECONDS, ScheduledTokens, Scheduler
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters
from jinfer.errors import JinferError
from jinfer.executor.encoder_cache import EncoderCache
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.model_runner import ModelRunner, StepTrace
from jinfer.executor.sampler import Mask, Sampler, SamplerOutput
from jinfer.executor.speculative.costs import StepCostModel, shares_of
from jinfer.executor.speculative.drafter import known, unread
from jinfer.executor.speculative.manager import Draft, DraftManager
from jinfer.executor.storage import JoinedStorage
from jinfer.executor.verifier import REJECTED, SampleRow
from jinfer.kv_cache.allocator import CacheAllocator, HostSwap
from jinfer.kv_cache.prefix import PrefixCache
from jinfer.models.model import Model
from jinfer.ops.batch import Chunk
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.ops.token_buffer import UNREAD
from jinfer.planner.plan import Plan


@dataclass
class InflightBatch:
    """A step that has been dispatched."""

    step: list[ScheduledTokens]
    began: float
    is_decoding: bool  # it has no prefill, and so may have drafts
    drafts: dict[Sequence, Draft]
    hidden: jax.Array
    drawing: dict[Sequence, range]  # each one's rows of `hidden`
    trail: StepTrace
    drawn: SamplerOutput | None = None
    unsampled: list[ScheduledTokens] = field(
        default_factory=list
    )  # the chunks of a prefill from which nothing is drawn
    faults: jax.Array | None = None  # which of their last rows are not finite


class EngineCore:
    """Only the engine's thread may call it."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        viewing: EncoderCache | None,
        counters: Counters,
        on_exit: Callable[[Sequence], None],
        costs: StepCostModel | None = None,
    ) -> None:
        self._lag, self._depth, self._viewing, self._counters = plan.lag, plan.pipeline_depth, viewing, counters
        shapes = {group: plan.cache_shapes(group) for group in plan.device_map.groups}
        self.runner = ModelRunner(model.params, plan.device_map, shapes, meshes, plan, verifies=True)
        self._sampler = Sampler(model, plan, meshes[plan.device_map.head])
        self.costs = costs or StepCostModel([shares_of(file, model) for file in plan.drafters])
        self._drafting = DraftManager(model, plan, meshes, self.runner, self._sampler, self.costs)
        pools = self.runner.pools + [part for drafter in self._drafting.models for part in drafter.pools]
        states = self.runner.states + [part for drafter in self._drafting.models for part in drafter.states]
        self.pools, self.states, spill, slots = pools, states, HostSwap(plan.cache_ram_bytes), plan.parallel
        snapshots = (
            CacheAllocator(range(slots, plan.state_slots), JoinedStorage(states), spill) if plan.state_bytes else None
        )
        cache = PrefixCache(PAGE_TOKENS, CacheAllocator(range(plan.pages), JoinedStorage(pools), spill), snapshots)
        self.scheduler = Scheduler(slots, plan.step_tokens, cache, self._start, on_exit, self._drafting.catch_up)
        self._results = Results(model, self.runner, self.scheduler, counters)
        self._flights: deque[InflightBatch] = deque()
        self._settled = 0.0  # when the last step was
        self.check_files: Callable[[], None] = lambda: None  # raises if the weights have changed under a step

    @property
    def idle(self) -> bool:
        return not (self._flights or self.scheduler.running or self.scheduler.waiting)

    def advance(self) -> None:
        if self._viewing and self._viewing.lacking(self.scheduler.running):
            self._settle_until(0)
            began = time.perf_counter()
            self._viewing.work(self.scheduler.running, STALL_SECONDS)
            self._counters.prompt_seconds += time.perf_counter() - began
        if self._flights and self._drafting.needs_tokens(self.scheduler.running):
            self._settle_until(0)
        if step := self.scheduler.next_step(unsettled=bool(self._flights)):
            self._flights.append(self._dispatch(step))
        is_prefilling = not any(flight.drawn for flight in self._flights)
        self._settle_until((self._depth if is_prefilling else self._lag) if step else 0)

    def settle(self) -> None:
        self._settle_until(0)

    def drain(self) -> None:
        """Ends every sequence without a word to it, and caches what it has computed."""
        self.settle()
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            sequence.cancelled = True
        self.scheduler.add()
        self.scheduler.next_step()
        self.wait()

    def trails(self) -> list[StepTrace]:
        """Of the steps under way, the oldest first. Any thread may ask."""
        return [*(flight.trail for flight in self._flights.copy()), self.runner.trail]

    def wait(self) -> None:
        """For the programs that nobody reads, such as the last commit."""
        jax.block_until_ready([x for part in self.pools + self.states for x in part.arrays if isinstance(x, jax.Array)])

    def _start(self, sequence: Sequence) -> None:
        spared = sequence.breakers.spared if sequence.breakers else np.zeros(0, int)
        self._sampler.start(sequence.slot, sequence.request.sampling, sequence.tokens, spared)
        self._drafting.start(sequence)
        if self._viewing:
            self._viewing.lacking([sequence])
        if sequence.started is None:
            sequence.started = time.perf_counter()
            self._counters.cached_tokens += sequence.computed
            self._results.report_prefill(sequence, sequence.computed)

    def _dispatch(self, step: list[ScheduledTokens]) -> InflightBatch:
        began, sequences = time.perf_counter(), [work.sequence for work in step]
        is_decoding = all(sequence.is_replying for sequence in sequences)
        drafts = self._drafting.propose(sequences, self.scheduler.make_room) if is_decoding else {}
        chunks = [self._chunk(work, drafts.get(work.sequence)) for work in step]
        step = [work._replace(end=work.start + len(chunk.tokens)) for work, chunk in zip(step, chunks, strict=True)]
        tape = self._sampler.tape if any(chunk.tokens[0] == UNREAD for chunk in chunks) else None
        run = self.runner.forward(chunks, tape, is_decoding)
        ends = list(itertools.accumulate(len(chunk.tokens) for chunk in chunks))
        drawing = {
            sequence: range(row - (end + 1 - sequence.length), row)
            for (sequence, _, end), row in zip(step, ends, strict=True)
            if sequence.length <= end < sequence.limit
        }
        waits = any(sequence.is_steered and sequence.unread for sequence in drawing)
        self.scheduler.complete(step)

        flight = InflightBatch(step, began, is_decoding, drafts, run.hidden, drawing, self.runner.trail)
        last_rows = {work: end - 1 for work, end in zip(step, ends, strict=True) if work.sequence not in drawing}
        if last_rows and not is_decoding:
            flight.unsampled = list(last_rows)
            flight.faults = self.runner.find_faults(run.hidden, list(last_rows.values()))
        if drawing:
            logits = self.runner.logits(run.hidden, [row for rows in drawing.values() for row in rows])
            if waits:
                self._settle_until(0)
            draws, masks = zip(*(row for each in drawing for row in self._draws(each, drafts.get(each))), strict=True)
            flight.drawn = self._sampler.draw(logits, draws, masks)
        if drafts:
            self.runner.commit(run, self._sampler.tape)
        for drafter in self._drafting.models:
            drafter.follow(run, self._sampler.tape)
        self.scheduler.publish(step)
        return flight

    def _chunk(self, work: ScheduledTokens, draft: Draft | None) -> Chunk:
        sequence, start, end = work
        tokens = (sequence.tokens[start:end] or [UNREAD]) + (draft.tokens if draft else [])
        if UNREAD in (tokens[0], tokens[-1]):
            return unread(sequence, len(tokens), 0, tentative=draft is not None)
        chunk = known(sequence, tokens, start, tentative=draft is not None)
        return chunk._replace(images=self._viewing.rows(sequence, start, end)) if self._viewing else chunk

    def _draws(self, sequence: Sequence, draft: Draft | None) -> list[tuple[SampleRow, Mask]]:
        """A guide looks ahead along the drafts. The rows past the point where it stops are skipped."""
        tokens = (draft.read() if sequence.is_steered else draft.tokens) if draft else []
        masks: list[Mask] = [None] * (1 + len(tokens))
        try:
            if sequence.request.grammar and sequence.slot >= 0:
                masks = sequence.request.grammar.allowed(tokens)
        except JinferError as error:
            self._results.fail(sequence, error)
        reaches = sequence.breakers.reaches(tokens) if sequence.breakers else itertools.repeat(0)
        rows = enumerate(zip(masks, reaches, [UNREAD, *tokens], strict=False))
        draws = [(SampleRow(sequence.slot, depth, reach, token), mask) for depth, (mask, reach, token) in rows]
        return draws + [(SampleRow(-1), None)] * (1 + len(tokens) - len(draws))

    def _settle_until(self, left: int) -> None:
        while len(self._flights) > left:
            self._settle(self._flights[0])
            self._flights.popleft()

    def _settle(self, flight: InflightBatch) -> None:
        """A sequence with no slot ended after the step was dispatched, and its results are dropped."""
        if flight.drawn is None:
            flight.hidden.block_until_ready()  # or steps would pile up on the device, where they cannot be cancelled
        if flight.faults is not None:
            _check_prefill(flight.unsampled, flight.faults)
        drawn = iter(flight.drawn.read() if flight.drawn else [])
        self.check_files()
        began, self._settled = max(flight.began, self._settled), time.perf_counter()
        if flight.is_decoding:
            self._drafting.timed(len(flight.step), flight.drafts, self._settled - began)
        else:
            self.scheduler.timed(flight.step, self._settled - began)
        self._results.count(flight.step, self._settled - began)
        row = 0
        for work in flight.step:
            sequence, start, end = work
            results = list(itertools.islice(drawn, len(flight.drawing.get(sequence, ()))))
            if sequence.slot >= 0:
                if start < len(sequence.request.prompt) == len(sequence.tokens):
                    self._results.report_logits(work, flight.hidden, row)
                    self._results.report_prefill(sequence, end)
                if results:
                    if draft := flight.drafts.get(sequence):
                        self._drafting.review(sequence, draft, sum(token != REJECTED for token, _ in results) - 1)
                    self._results.take(sequence, results)
                elif end == sequence.limit:
                    self._results.cut_off(sequence)
            row += end - start


def _check_prefill(chunks: list[ScheduledTokens], faults: jax.Array) -> None:
    """Chunks are cached before any logits are drawn from them. A bad value in one reaches its last row."""
    for work, is_faulty in zip(chunks, np.asarray(faults), strict=False):
        if work.sequence.slot >= 0 and is_faulty:
            raise NotFiniteError(f"the hidden state at position {work.end - 1} is not finite")
