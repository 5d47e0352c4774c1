"""A step has two halves: it is dispatched to the device, and it is settled when the host reads its tokens.

With a lag of 0, each step is settled before the next is dispatched. With a lag of 1, the next is dispatched first, and
takes its tokens from the sampler's history, so the device never waits for the host.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from jinfer.cache.prefix import PrefixCache
from jinfer.cache.shelf import Shelf, Spill
from jinfer.engine.request import Event, FinishReason, Logits, Logprob, Prefilled, Progress
from jinfer.engine.runner import Runner
from jinfer.engine.sampler import Draw, Drawn, Sampler
from jinfer.engine.scheduler import Scheduler, Work
from jinfer.engine.sequence import Sequence
from jinfer.engine.statistics import Counters
from jinfer.errors import JinferError, RequestError
from jinfer.models.model import Model
from jinfer.ops.batch import Chunk
from jinfer.ops.feed import UNREAD
from jinfer.ops.pool import PAGE_TOKENS
from jinfer.ops.sample import NONE_ALLOWED, NOT_FINITE
from jinfer.placement.plan import LOGIT_ROWS, Plan


@dataclass
class Flight:
    """A step that has been dispatched."""

    step: list[Work]
    began: float
    hidden: jax.Array
    drawing: list[Sequence]
    drawn: Drawn | None = None


class Steps:
    """Only the engine's thread may call it."""

    def __init__(self, model: Model, plan: Plan, counters: Counters, on_exit: Callable[[Sequence], None]) -> None:
        self._model, self._lag, self._counters = model, plan.lag, counters
        self.runner, self._sampler = Runner(model, plan), Sampler(model, plan)
        spill, slots = Spill(plan.cache_ram_bytes), plan.parallel
        places = range(slots, slots + plan.snapshots)
        snapshots = Shelf(places, self.runner.states, spill) if plan.state_bytes else None
        cache = PrefixCache(PAGE_TOKENS, Shelf(range(plan.pages), self.runner.pools, spill), snapshots)
        self.scheduler = Scheduler(slots, plan.step_tokens, cache, self._start, on_exit)
        self._flights: deque[Flight] = deque()
        self._settled = 0.0  # when the last step was

    @property
    def idle(self) -> bool:
        return not (self._flights or self.scheduler.running or self.scheduler.waiting)

    def advance(self) -> None:
        if step := self.scheduler.next_step(unsettled=bool(self._flights)):
            self._flights.append(self._dispatch(step))
        self._settle_until(self._lag if step else 0)

    def _start(self, sequence: Sequence) -> None:
        spared = sequence.breakers.spared if sequence.breakers else np.zeros(0, int)
        self._sampler.start(sequence.slot, sequence.request.sampling, sequence.tokens, spared)
        if sequence.started is None:
            sequence.started = time.perf_counter()
            self._counters.cached_tokens += sequence.computed
            self._report_prefill(sequence, sequence.computed)

    def _dispatch(self, step: list[Work]) -> Flight:
        began = time.perf_counter()
        chunks = [Chunk(s.tokens[start:end] or [UNREAD], start, s.lease.places, s.slot) for s, start, end in step]
        hidden = self.runner.forward(chunks, self._sampler.history if self._flights else None)
        self.scheduler.complete(step)

        flight, draws, rows, row = Flight(step, began, hidden, []), [], [], 0
        for sequence, start, end in step:
            row += end - start
            if len(sequence.tokens) <= end < sequence.limit:
                flight.drawing.append(sequence)
                draws.append(Draw(sequence.slot, end))
                rows.append(row - 1)
        if rows:
            logits = self.runner.logits(hidden, rows)
            if any(sequence.is_steered and sequence.unread > 1 for sequence in flight.drawing):
                self._settle_until(0)
            flight.drawn = self._sampler.draw(logits, list(map(self._steer, flight.drawing, draws)))
        return flight

    def _steer(self, sequence: Sequence, draw: Draw) -> Draw:
        if not sequence.is_steered or sequence.slot < 0:
            return draw
        try:
            mask = sequence.request.guide.allowed() if sequence.request.guide else None
        except JinferError as error:
            self._end(sequence, error)
            return draw
        reach = sequence.breakers.reach if sequence.breakers else 0
        return draw._replace(reach=reach, mask=None if mask is None else mask.copy())

    def _settle_until(self, left: int) -> None:
        while len(self._flights) > left:
            self._settle(self._flights.popleft())

    def _settle(self, flight: Flight) -> None:
        """A sequence with no slot ended after the step was dispatched, and its results are dropped."""
        if flight.drawn is None:
            flight.hidden.block_until_ready()  # or steps would pile up on the device, where they cannot be cancelled
        results = dict(zip(flight.drawing, flight.drawn.read() if flight.drawn else [], strict=True))
        began, self._settled = max(flight.began, self._settled), time.perf_counter()
        self.scheduler.timed(flight.step, self._settled - began)
        self._count(flight.step, self._settled - began)
        row = 0
        for work in flight.step:
            sequence, start, end = work
            if sequence.slot >= 0:
                if start < len(sequence.request.prompt) == len(sequence.tokens):
                    self._report_logits(work, flight.hidden, row)
                    self._report_prefill(sequence, end)
                if sequence in results:
                    self._accept(sequence, *results[sequence])
                elif end == sequence.limit:
                    self._end(sequence, self._progress(sequence, None, None, "length"))
            row += end - start

    def _accept(self, sequence: Sequence, token: int, logprob: Logprob | None) -> None:
        position, is_end = len(sequence.tokens), token in self._model.tokenizer.end_ids
        sequence.unread -= 1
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
                self._end(sequence, error)
        return None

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
        return Progress(token, logprob, end, _age(sequence), sequence.cached or 0)

    def _count(self, step: list[Work], seconds: float) -> None:
        prompt = sum(max(0, min(end, len(sequence.request.prompt)) - start) for sequence, start, end in step)
        share, counters = prompt / sum(end - start for _, start, end in step), self._counters
        counters.prompt_tokens += prompt
        counters.prompt_seconds += share * seconds
        counters.predicted_seconds += (1 - share) * seconds
        counters.steps += 1
        counters.busy_slots += len(step)


def _age(sequence: Sequence) -> float:
    return time.perf_counter() - (sequence.started or 0)
