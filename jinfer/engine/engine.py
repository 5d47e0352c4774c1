"""The engine: one thread that owns the pools and runs step after step."""

import contextlib
import dataclasses
import gc
import itertools
import logging
import queue
import secrets
import threading
from collections.abc import Callable, Mapping

import jax
import numpy as np

from jinfer.cache.landmarks import landmarks
from jinfer.engine.breakers import Breakers, Spellings
from jinfer.engine.compilation import cached_compilation
from jinfer.engine.encoder import Encoder
from jinfer.engine.inbox import Inbox
from jinfer.engine.request import Event, Request
from jinfer.engine.sequence import Sequence
from jinfer.engine.statistics import Counters, Statistics, take_statistics
from jinfer.engine.steps import Steps
from jinfer.engine.viewing import Viewing
from jinfer.errors import ContextError, JinferError, RequestError
from jinfer.models.model import Model
from jinfer.options.sampling import Sampling
from jinfer.pictures.geometry import Geometry
from jinfer.pictures.views import Cutter
from jinfer.placement.cuda import give_back
from jinfer.placement.layout import Group
from jinfer.placement.plan import Plan
from jinfer.placement.site import Site

log = logging.getLogger(__name__)


class Engine:
    """Any thread may call it."""

    def __init__(self, model: Model, plan: Plan, sites: Mapping[Group, Site], encoder: Encoder | None = None) -> None:
        self.model, self.plan, self.sites, self.encoder = model, plan, sites, encoder
        self.context = plan.request_context
        self.cutter: Cutter | None = plan.projector.cutter if plan.projector else None
        self.max_queue: int | None = None  # a server sets it: with so many waiting, `submit` raises BusyError
        self._inbox, self._counters, self._spellings = Inbox(), Counters(), Spellings(model.tokenizer)
        self._is_abandoned = False
        self._is_spatial = bool(np.any(model.params.rope.axes))  # it has M-RoPE
        viewing = Viewing(encoder.encode, plan.step_tokens, plan.encoded_rows) if encoder else None
        with cached_compilation():
            self._steps = Steps(model, plan, sites, viewing, self._counters, self._inbox.remove)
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
        if request.pictures and not self.cutter:
            raise RequestError("pictures need a projector, and none is loaded; name one with --mmproj")
        if request.sampling.mirostat:
            raise RequestError("the model's file suggests Mirostat, which jinfer does not have; set mirostat to 0")
        banned = {token for token, bias in request.sampling.logit_bias if bias < -1e30}
        if len(banned | (self.model.tokenizer.end_ids if request.sampling.ignore_eos else set())) == vocab_size:
            raise RequestError("logit_bias bans every token")

    def submit(self, request: Request, deliver: Callable[[Event], object]) -> Sequence:
        """Queues a request. `deliver` gets its events on the engine's thread, so it must be quick and never raise."""
        self.check(request)
        if request.sampling.seed < 0:
            sampling = dataclasses.replace(request.sampling, seed=secrets.randbits(64))
            request = dataclasses.replace(request, sampling=sampling)
        count, step, sampling = len(request.prompt), self.plan.snapshot_step, request.sampling
        limit = self.context if sampling.max_tokens < 0 else min(self.context, count + sampling.max_tokens)
        sequence = Sequence(request, deliver, list(request.prompt), limit)
        sequence.geometry = Geometry(request.pictures if self._is_spatial else ())
        sequence.reported = count if request.logits_from is None else request.logits_from
        if self.plan.snapshots and sequence.shares:
            sequence.landmarks = sorted(landmarks(request.prompt, self.model.tokenizer))
            sequence.marks = {*sequence.landmarks, *range(step, count, step)}
        if "dry" in sampling.chain:
            sequence.breakers = Breakers(self._spellings, sampling.breakers, request.prompt)
        self._inbox.put(sequence, None if self.max_queue is None else self.plan.parallel + self.max_queue)
        return sequence

    def warm_up(self) -> None:
        """A dry run of a prefill, of decoding and of a draft, before any request. A device that fails does so here."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        if self.context > 2:
            self.submit(
                Request((0, 0), Sampling(max_tokens=2 + bool(self.plan.drafters), cache_prompt=False, ignore_eos=True)),
                events.put,
            )
            try:
                while not (isinstance(event := events.get(), JinferError) or getattr(event, "finish_reason", None)):
                    pass
            except KeyboardInterrupt:  # nobody has the engine yet, so nobody else could close it
                self.close()
                raise
        if self.stopped:
            raise JinferError(self.stopped)
        vars(self._counters).update(vars(Counters()))

    @property
    def stopped(self) -> str | None:
        """Why the engine has ended, if it has."""
        return self._inbox.stopped

    def statistics(self) -> Statistics:
        """It never waits for a step."""
        return take_statistics(self._counters, self._inbox.open(), self.plan.parallel)

    def close(self) -> None:
        """Ends after the step that is running. Open requests get an error."""
        self._inbox.close()
        if threading.current_thread() is not self._thread and not self._is_abandoned:
            self._thread.join()

    def abandon(self, reason: str) -> None:
        """Open requests get an error now, since the step that is running may never end."""
        self._is_abandoned = True
        self._inbox.stop(reason)

    def _serve(self) -> None:
        reason = "the model has been closed"
        try:
            while (arrivals := self._inbox.take(wait=self._steps.idle)) is not None:
                if arrivals:
                    self._steps.scheduler.add(*arrivals)
                self._steps.advance()
            self._steps.wait()
        except Exception as error:
            log.debug("the engine failed", exc_info=True)
            reason = f"the engine failed: {type(error).__name__}: {' '.join(str(error).split())}"
        self._inbox.stop(reason)
        del self._steps
        gc.collect()  # the prefix tree has cycles, and it holds the pools
        local = (device for site in self.sites.values() for device in site.whole.addressable_devices)
        cards = [device for device in local if device.platform != "cpu"]
        weights = self.model.params, self.model.drafters, self.encoder and self.encoder.weights
        for array in jax.tree.leaves(weights) if cards else ():
            if isinstance(array, jax.Array):  # RoPE's tables are NumPy's
                array.delete()
        for card in cards:
            with contextlib.suppress(JinferError):  # a device that has failed has nothing to give
                give_back(card)
