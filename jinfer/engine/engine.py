"""The engine: one thread that owns the pools and runs step after step."""

import dataclasses
import gc
import itertools
import logging
import queue
import secrets
import threading
import time
from collections.abc import Callable

import jax
import numpy as np

from jinfer.cache.landmarks import landmarks
from jinfer.cache.prefix import PrefixCache
from jinfer.cache.shelf import Shelf, Spill
from jinfer.engine.compilation import cached_compilation
from jinfer.engine.request import Event, FinishReason, Logits, Logprob, Progress, Request
from jinfer.engine.runner import Runner
from jinfer.engine.sampler import Sampler
from jinfer.engine.scheduler import Scheduler, Sequence, Work
from jinfer.engine.statistics import Statistics
from jinfer.errors import ContextError, JinferError, RequestError
from jinfer.models.model import Model
from jinfer.ops.batch import Chunk
from jinfer.ops.pool import PAGE_TOKENS
from jinfer.placement.plan import LOGIT_ROWS, Plan

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.context = plan.context  # the most tokens of one request, with its reply
        self.max_queue: int | None = None  # a server sets it: with so many waiting, `submit` raises BusyError
        with cached_compilation():
            self._runner, self._sampler = Runner(model, plan), Sampler(model, plan)
        spill, slots = Spill(plan.cache_ram_bytes), plan.parallel
        snapshots = (
            Shelf(range(slots, slots + plan.snapshots), self._runner.states, spill) if plan.state_bytes else None
        )
        cache = PrefixCache(PAGE_TOKENS, Shelf(range(plan.pages), self._runner.pools, spill), snapshots)
        self._scheduler = Scheduler(slots, plan.step_tokens, cache, self._start)
        self._inbox: queue.SimpleQueue[Sequence | None] = queue.SimpleQueue()
        self._door = threading.Lock()  # nothing enters the inbox once `_stopped` is set
        self._stopped: str | None = None
        self._thread = threading.Thread(target=self._serve, name="jinfer-engine", daemon=True)
        self._thread.start()

    def check(self, request: Request) -> None:
        """Raises if the request cannot run."""
        count, vocab_size = len(request.prompt), self.model.config.vocab_size
        if not count:
            raise RequestError("the prompt is empty")
        if count + (request.logits_from is None) > self.context:
            raise ContextError(count, self.context)
        for token in itertools.chain(request.prompt, (token for token, _ in request.sampling.logit_bias)):
            if not 0 <= token < vocab_size:
                raise RequestError(f"token id {token} is outside the vocabulary of {vocab_size} tokens")
        banned = {token for token, bias in request.sampling.logit_bias if bias < -1e30}
        if len(banned | (self.model.tokenizer.end_ids if request.sampling.ignore_eos else set())) == vocab_size:
            raise RequestError("logit_bias bans every token")

    def submit(self, request: Request, deliver: Callable[[Event], object]) -> Sequence:
        """Queues a request. `deliver` gets its events on the engine's thread, so it must be quick and never raise."""
        self.check(request)
        if request.sampling.seed < 0:
            sampling = dataclasses.replace(request.sampling, seed=secrets.randbits(64))
            request = dataclasses.replace(request, sampling=sampling)
        count, step = len(request.prompt), self.plan.snapshot_step
        sequence = Sequence(request, deliver, list(request.prompt))
        sequence.reported = count if request.logits_from is None else request.logits_from
        if self.plan.snapshots and sequence.shares:
            sequence.landmarks = sorted(landmarks(request.prompt, self.model.tokenizer))
            sequence.marks = {*sequence.landmarks, *range(step, count, step)}
        with self._door:
            if self._stopped:
                raise JinferError(self._stopped)
            self._inbox.put(sequence)
        return sequence

    @property
    def stopped(self) -> str | None:
        """Why the engine has ended, if it has."""
        return self._stopped

    def statistics(self) -> Statistics:
        """It may be called from any thread, and never waits for a step."""
        return Statistics(slots=(None,) * self.plan.parallel)

    def close(self) -> None:
        """Ends after the step that is running. Open requests get an error."""
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        reason = "the model has been closed"
        try:
            while self._receive():
                if step := self._scheduler.next_step():
                    self._run(step)
        except Exception as error:
            log.debug("the engine failed", exc_info=True)
            reason = f"the engine failed: {type(error).__name__}: {' '.join(str(error).split())}"
        with self._door:
            self._stopped = reason
        while not self._inbox.empty():
            self._receive()
        for sequence in [*self._scheduler.running, *self._scheduler.waiting]:
            sequence.deliver(JinferError(reason))
        del self._runner, self._sampler, self._scheduler
        gc.collect()  # the prefix tree has cycles, and it holds the pools

    def _receive(self) -> bool:
        """Takes in new requests, and waits for one if there is no work. False means that the engine should end."""
        while not self._inbox.empty() or not (self._scheduler.running or self._scheduler.waiting):
            if (sequence := self._inbox.get()) is None:
                return False
            self._scheduler.add(sequence)
        return True

    def _start(self, sequence: Sequence) -> None:
        sequence.started = sequence.started or time.perf_counter()
        self._sampler.start(sequence.slot, sequence.request.sampling, sequence.tokens)

    def _run(self, step: list[Work]) -> None:
        hidden = self._runner.forward(
            [Chunk(s.tokens[start:end], start, s.lease.places, s.slot) for s, start, end in step]
        )
        self._scheduler.complete(step)

        drawing, rows, row = [], [], 0
        for work in step:
            sequence = work.sequence
            self._report_logits(work, hidden, row)
            row += work.end - work.start
            if work.end < len(sequence.tokens):
                continue
            if sequence.request.sampling.max_tokens == 0:
                self._report(sequence, None, None, "length")
            else:
                drawing.append(sequence)
                rows.append(row - 1)
        if not drawing:
            hidden.block_until_ready()  # or steps would pile up on the device, where they cannot be cancelled
            return
        draws = [(sequence.slot, len(sequence.tokens)) for sequence in drawing]
        for sequence, drawn in zip(drawing, self._sampler.draw(self._runner.logits(hidden, rows), draws), strict=True):
            self._accept(sequence, *drawn)

    def _report_logits(self, work: Work, hidden: jax.Array, row: int) -> None:
        sequence, start, end = work
        positions = range(max(start, sequence.reported), min(end, len(sequence.request.prompt)))
        sequence.reported += len(positions)
        for index in range(0, len(positions), LOGIT_ROWS):
            rows = [row + position - start for position in positions[index : index + LOGIT_ROWS]]
            sequence.deliver(Logits(np.asarray(self._runner.logits(hidden, rows))[: len(rows)]))

    def _accept(self, sequence: Sequence, token: int, logprob: Logprob | None) -> None:
        if token < 0:
            self._scheduler.release(sequence)
            sequence.deliver(self.model.header.error(f"the logits at position {len(sequence.tokens)} are not finite"))
            return
        sequence.tokens.append(token)
        count, request = len(sequence.tokens), sequence.request
        full = count == self.plan.context or count - len(request.prompt) == request.sampling.max_tokens
        self._report(
            sequence, token, logprob, "stop" if token in self.model.tokenizer.end_ids else "length" if full else None
        )

    def _report(self, sequence: Sequence, token: int | None, logprob: Logprob | None, end: FinishReason | None) -> None:
        if end:
            self._scheduler.release(sequence)
        seconds = time.perf_counter() - (sequence.started or 0)
        sequence.deliver(Progress(token, logprob, end, seconds, sequence.cached or 0))
