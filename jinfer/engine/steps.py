"""A step has two halves: it is dispatched to the device, and it is settled when the host reads its tokens.

With a lag of 0, each step is settled before the next is dispatched. With a lag of 1, the next is dispatched first, and
takes its tokens and positions from the tape, so the device never waits for the host. Until then the host counts every
draft as accepted. Chunks of a prefill need no tokens, so enough of them are under way to keep every stage busy.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from jinfer.cache.prefix import PrefixCache
from jinfer.cache.shelf import Shelf, Spill
from jinfer.engine.drafting import Draft, Drafting
from jinfer.engine.request import Event, FinishReason, Logits, Logprob, Prefilled, Progress
from jinfer.engine.runner import Runner
from jinfer.engine.sampler import Drawn, Mask, Sampler
from jinfer.engine.scheduler import Scheduler, Work
from jinfer.engine.sequence import Sequence
from jinfer.engine.statistics import Counters
from jinfer.errors import JinferError, RequestError
from jinfer.models.model import Model
from jinfer.ops.batch import Chunk
from jinfer.ops.pool import PAGE_TOKENS
from jinfer.ops.sample import NONE_ALLOWED, NOT_FINITE
from jinfer.ops.tape import UNREAD, unread
from jinfer.placement.layout import Group
from jinfer.placement.plan import LOGIT_ROWS, Plan
from jinfer.placement.site import Site
from jinfer.placement.storage import Joined
from jinfer.speculation.verifier import REJECTED, Draw


@dataclass
class Flight:
    """A step that has been dispatched."""

    step: list[Work]
    began: float
    is_decoding: bool  # it has no prefill, and so may have drafts
    drafts: dict[Sequence, Draft]
    hidden: jax.Array
    drawing: dict[Sequence, range]  # each one's rows of `hidden`
    drawn: Drawn | None = None


class Steps:
    """Only the engine's thread may call it."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        sites: Mapping[Group, Site],
        counters: Counters,
        on_exit: Callable[[Sequence], None],
    ) -> None:
        self._model, self._lag, self._depth, self._counters = model, plan.lag, plan.pipeline_depth, counters
        shapes = {group: plan.cache_shapes(group) for group in plan.layout.groups}
        self.runner = Runner(model.params, plan.layout, shapes, sites, plan, verifies=True)
        self._sampler = Sampler(model, plan, sites[plan.layout.head])
        self._drafting = Drafting(model, plan, sites, self.runner, self._sampler)
        pools = Joined(self.runner.pools + [part for drafter in self._drafting.models for part in drafter.pools])
        states = Joined(self.runner.states + [part for drafter in self._drafting.models for part in drafter.states])
        spill, slots = Spill(plan.cache_ram_bytes), plan.parallel
        snapshots = Shelf(range(slots, plan.state_slots), states, spill) if plan.state_bytes else None
        cache = PrefixCache(PAGE_TOKENS, Shelf(range(plan.pages), pools, spill), snapshots)
        self.scheduler = Scheduler(slots, plan.step_tokens, cache, self._start, on_exit, self._drafting.catch_up)
        self._flights: deque[Flight] = deque()
        self._settled = 0.0  # when the last step was

    @property
    def idle(self) -> bool:
        return not (self._flights or self.scheduler.running or self.scheduler.waiting)

    def advance(self) -> None:
        if self._flights and self._drafting.needs_tokens(self.scheduler.running):
            self._settle_until(0)
        if step := self.scheduler.next_step(unsettled=bool(self._flights)):
            self._flights.append(self._dispatch(step))
        is_prefilling = not any(flight.drawn for flight in self._flights)
        self._settle_until((self._depth if is_prefilling else self._lag) if step else 0)

    def _start(self, sequence: Sequence) -> None:
        spared = sequence.breakers.spared if sequence.breakers else np.zeros(0, int)
        self._sampler.start(sequence.slot, sequence.request.sampling, sequence.tokens, spared)
        self._drafting.start(sequence)
        if sequence.started is None:
            sequence.started = time.perf_counter()
            self._counters.cached_tokens += sequence.computed
            self._report_prefill(sequence, sequence.computed)

    def _dispatch(self, step: list[Work]) -> Flight:
        began, sequences = time.perf_counter(), [work.sequence for work in step]
        is_decoding = all(sequence.is_replying for sequence in sequences)
        drafts = self._drafting.propose(sequences, self.scheduler.make_room) if is_decoding else {}
        chunks = [_chunk(work, drafts.get(work.sequence)) for work in step]
        step = [work._replace(end=work.start + len(chunk.tokens)) for work, chunk in zip(step, chunks, strict=True)]
        tape = self._sampler.tape if any(chunk.tokens[0] == UNREAD for chunk in chunks) else None
        run = self.runner.forward(chunks, tape, is_decoding)
        ends = itertools.accumulate(len(chunk.tokens) for chunk in chunks)
        drawing = {
            sequence: range(row - (end + 1 - sequence.length), row)
            for (sequence, _, end), row in zip(step, ends, strict=True)
            if sequence.length <= end < sequence.limit
        }
        waits = any(sequence.is_steered and sequence.unread for sequence in drawing)
        self.scheduler.complete(step)

        flight = Flight(step, began, is_decoding, drafts, run.hidden, drawing)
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

    def _draws(self, sequence: Sequence, draft: Draft | None) -> list[tuple[Draw, Mask]]:
        """A guide looks ahead along the drafts. The rows past the point where it stops are skipped."""
        tokens = (draft.read() if sequence.is_steered else draft.tokens) if draft else []
        masks: list[Mask] = [None] * (1 + len(tokens))
        try:
            if sequence.request.guide and sequence.slot >= 0:
                masks = sequence.request.guide.allowed(tokens)
        except JinferError as error:
            self._fail(sequence, error)
        reaches = sequence.breakers.reaches(tokens) if sequence.breakers else itertools.repeat(0)
        rows = enumerate(zip(masks, reaches, [UNREAD, *tokens], strict=False))
        draws = [(Draw(sequence.slot, depth, reach, token), mask) for depth, (mask, reach, token) in rows]
        return draws + [(Draw(-1), None)] * (1 + len(tokens) - len(draws))

    def _settle_until(self, left: int) -> None:
        while len(self._flights) > left:
            self._settle(self._flights.popleft())

    def _settle(self, flight: Flight) -> None:
        """A sequence with no slot ended after the step was dispatched, and its results are dropped."""
        if flight.drawn is None:
            flight.hidden.block_until_ready()  # or steps would pile up on the device, where they cannot be cancelled
        drawn = iter(flight.drawn.read() if flight.drawn else [])
        began, self._settled = max(flight.began, self._settled), time.perf_counter()
        if flight.is_decoding:
            self._drafting.timed(len(flight.step), flight.drafts, self._settled - began)
        else:
            self.scheduler.timed(flight.step, self._settled - began)
        self._count(flight.step, self._settled - began)
        row = 0
        for work in flight.step:
            sequence, start, end = work
            results = list(itertools.islice(drawn, len(flight.drawing.get(sequence, ()))))
            if sequence.slot >= 0:
                if start < len(sequence.request.prompt) == len(sequence.tokens):
                    self._report_logits(work, flight.hidden, row)
                    self._report_prefill(sequence, end)
                if results:
                    self._take(sequence, results, flight.drafts.get(sequence))
                elif end == sequence.limit:
                    self._end(sequence, self._progress(sequence, None, None, "length"))
            row += end - start

    def _take(self, sequence: Sequence, results: list[tuple[int, Logprob | None]], draft: Draft | None) -> None:
        standing = [result for result in results if result[0] != REJECTED]
        sequence.unread -= len(results)
        sequence.computed -= len(results) - len(standing)
        if draft:
            self._drafting.review(sequence, draft, len(standing) - 1)
            sequence.drafted += len(draft.tokens)
            sequence.accepted += len(standing) - 1
            self._counters.count_draft(len(draft.tokens), len(standing) - 1)
        for token, logprob in standing:
            if sequence.slot >= 0:
                self._accept(sequence, token, logprob)

    def _accept(self, sequence: Sequence, token: int, logprob: Logprob | None) -> None:
        position, is_end = len(sequence.tokens), token in self._model.tokenizer.end_ids
        if token < 0 or is_end:
            sequence.computed = position  # `feed` kept the next step away from its state
        if token == NOT_FINITE:
            return self._end(sequence, self._model.header.error(f"the logits at position {position} are not finite"))
        if token == NONE_ALLOWED:
            return self._end(sequence, RequestError("logit_bias or ignore_eos bans every token that may come next"))
        sequence.tokens.append(token)
        self._counters.predicted_tokens += 1
        self._counters.longest_sequence = max(self._counters.longest_sequence, position + 1)
        if is_end or position + 1 == sequence.limit:
            return self._end(sequence, self._progress(sequence, token, logprob, "stop" if is_end else "length"))
        sequence.deliver(self._progress(sequence, token, logprob, None))
        if sequence.breakers:
            sequence.breakers.accept(token)
        if sequence.request.guide:
            try:
                sequence.request.guide.accept(token)
            except JinferError as error:
                self._fail(sequence, error)
        return None

    def _fail(self, sequence: Sequence, error: JinferError) -> None:
        sequence.computed = 0  # its state may lie anywhere in a run of drafts, so the reply is not cached
        self._end(sequence, error)

    def _end(self, sequence: Sequence, event: Event) -> None:
        self.scheduler.finish(sequence)
        sequence.deliver(event)

    def _report_logits(self, work: Work, hidden: jax.Array, row: int) -> None:
        sequence, start, end = work
        positions = range(max(start, sequence.reported), end)
        sequence.reported += len(positions)
        for index in range(0, len(positions), LOGIT_ROWS):
            rows = [row + position - start for position in positions[index : index + LOGIT_ROWS]]
            sequence.deliver(Logits(np.asarray(self.runner.logits(hidden, rows))[: len(rows)]))

    def _report_prefill(self, sequence: Sequence, processed: int) -> None:
        sequence.deliver(Prefilled(len(sequence.tokens), sequence.cached or 0, processed, _age(sequence)))

    @staticmethod
    def _progress(sequence: Sequence, token: int | None, logprob: Logprob | None, end: FinishReason | None) -> Progress:
        return Progress(token, logprob, end, _age(sequence), sequence.cached or 0, sequence.drafted, sequence.accepted)

    def _count(self, step: list[Work], seconds: float) -> None:
        prompt = sum(max(0, min(end, len(sequence.request.prompt)) - start) for sequence, start, end in step)
        share, counters = prompt / sum(end - start for _, start, end in step), self._counters
        counters.prompt_tokens += prompt
        counters.prompt_seconds += share * seconds
        counters.predicted_seconds += (1 - share) * seconds
        counters.steps += 1
        counters.busy_slots += len(step)


def _chunk(work: Work, draft: Draft | None) -> Chunk:
    sequence, start, end = work
    tokens = (sequence.tokens[start:end] or [UNREAD]) + (draft.tokens if draft else [])
    if UNREAD in (tokens[0], tokens[-1]):
        return unread(len(tokens), 0, sequence.lease.places, sequence.slot, draft is not None)
    return Chunk(tokens, start, sequence.lease.places, sequence.slot, draft is not None)


def _age(sequence: Sequence) -> float:
    return time.perf_counter() - (sequence.started or 0)
