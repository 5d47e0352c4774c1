"""The engine, as its callers see it. One thread of its own has the pools and runs the steps."""

import dataclasses
import itertools
import queue
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.engine.conversations import ConversationStore
from jinfer.engine.core import EngineCore
from jinfer.engine.dry import DryBreakers, TokenBytes
from jinfer.engine.input_queue import InputQueue
from jinfer.engine.loop import EngineLoop
from jinfer.engine.request import Event, Request, is_last
from jinfer.engine.resources import EngineResources, Origin
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters, Statistics, take_statistics
from jinfer.errors import ContextError, JinferError, RequestError
from jinfer.executor.compilation import cached_compilation
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.mesh import DeviceMesh
from jinfer.kv_cache.turn_boundaries import turn_boundaries
from jinfer.models.layers.rope import longest_context
from jinfer.models.model import Model
from jinfer.multimodal.mrope import MropePositions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.planner.plan import Plan
from jinfer.weights.stamps import Stamps

T = TypeVar("T")

USUAL_OPTIONS = EngineOptions()


class Engine:
    """Any thread may call it."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        encoder: VisionEncoder | None = None,
        options: EngineOptions = USUAL_OPTIONS,
        origin: Origin | None = None,
        conversations: ConversationStore | None = None,
    ) -> None:
        self.plan, self.meshes, self.encoder = plan, meshes, encoder
        self._origin = origin
        self._longest = longest_context(plan.header, origin.options if origin else ModelOptions())
        self.context = min(plan.request_context, self._longest)
        self.max_queue: int | None = None  # a server sets it: with so many waiting, `submit` raises BusyError
        self._input_queue, self._counters, self._spellings = InputQueue(), Counters(), TokenBytes(model.tokenizer)
        self._is_spatial = any(np.any(rope.axes) for rope in model.params.ropes)  # it has M-RoPE
        self.conversations = keeper = conversations or ConversationStore(
            plan, ModelOptions(), USUAL_OPTIONS, Stamps([])
        )
        keeper.call = self.call
        with cached_compilation():
            self._resources = EngineResources(
                model, plan, meshes, encoder, keeper, self._counters, self._input_queue.remove, origin
            )
        self.image_cache = self._resources.image_cache
        self._loop = EngineLoop(self._resources, self._input_queue, plan, options, origin)

    @property
    def model(self) -> Model:
        """While it sleeps, the weights are only shapes."""
        return self._resources.model

    def check_length(self, count: int, *, needs_reply: bool = True) -> None:
        """Raises if a prompt of so many tokens is empty or does not fit."""
        if not count:
            raise RequestError("the prompt is empty")
        if count + needs_reply > self.context:
            if self.context < self._longest:
                raise ContextError(count, self.context)
            override = f"--override-kv {self.model.config.architecture}.context_length=int:N"
            advice = f"that is the model's trained length, so extend it with RoPE scaling or {override},"
            raise ContextError(count, self.context, advice)

    def check(self, request: Request) -> None:
        """Raises if the request cannot run."""
        self.check_length(len(request.prompt), needs_reply=request.logits_from is None)
        vocab_size = self.model.config.vocab_size
        for token in itertools.chain(request.prompt, (token for token, _ in request.sampling.logit_bias)):
            if not 0 <= token < vocab_size:
                raise RequestError(f"token id {token} is outside the vocabulary of {vocab_size} tokens")
        if request.images and not self.image_cache:
            raise RequestError("images need a projector, and none is loaded; name one with --mmproj")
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
        sequence.geometry = MropePositions(request.images if self._is_spatial else ())
        sequence.reported = count if request.logits_from is None else request.logits_from
        if self.plan.snapshots and sequence.shares:
            sequence.turn_boundaries = sorted(turn_boundaries(request.prompt, self.model.tokenizer))
            sequence.marks = {*sequence.turn_boundaries, *range(step, count, step)}
        if "dry" in sampling.chain:
            sequence.breakers = DryBreakers(self._spellings, sampling.breakers, request.prompt)
        most = None if self.max_queue is None or request.is_further_choice else self.plan.parallel + self.max_queue
        self._input_queue.put(sequence, most)
        return sequence

    def run(self, request: Request) -> Iterator[Event]:
        """Submits it, and gives its events up to the last, which may be an error. Dropping them stops the work."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        sequence = self.submit(request, events.put)
        try:
            while not is_last(event := events.get()):
                yield event
            yield event
        finally:
            sequence.cancelled = True

    def warm_up(self) -> None:
        """A dry run of a prefill, of decoding and of a draft, before any request. A device that fails does so here."""
        sampling = Sampling(max_tokens=2 + bool(self.plan.drafters), cache_prompt=False, ignore_eos=True)
        if self.context > 2:
            try:
                list(self.run(Request((0, 0), sampling)))
            except KeyboardInterrupt:  # nobody has the engine yet, so nobody else could close it
                self.close()
                raise
        if self.stopped:
            raise JinferError(self.stopped)
        vars(self._counters).update(vars(Counters()))

    @property
    def stopped(self) -> str | None:
        """Why the engine has ended, if it has."""
        return self._input_queue.stopped

    def check_files(self) -> None:
        """Raises a ModelError if weights are in use from a file that has been written to."""
        if self._origin:
            self._origin.stamps.check_mapped()

    def statistics(self) -> Statistics:
        """It never waits for a step."""
        return take_statistics(self._counters, self._input_queue.open(), self.plan.parallel)

    @property
    def failure(self) -> str | None:
        """The reason of a failure or a hang, even of one while it was closing."""
        return self._loop.failure

    @property
    def is_sleeping(self) -> bool:
        return self._resources.core is None and not self.stopped

    @property
    def stalled_seconds(self) -> float:
        """For how long its work has shown no progress. It is 0 while there is none to do."""
        return self._loop.watchdog.stalled_seconds

    def sleep(self) -> None:
        """Gives the weights' and the pools' memory back to the system. With requests open, it raises BusyError."""
        self._loop.call(self._loop.sleep)

    def wake(self) -> None:
        """As a request would. If the memory or the files are not there, it raises UnavailableError and sleeps on."""
        self.call(lambda _: None)

    def call(self, function: Callable[[EngineCore | None], T], wake: bool = True) -> T:
        """Runs it on the engine's thread, with every step settled. Without `wake` it gets None from a sleeping engine,
        and does not count as use. A JinferError or an OSError comes back to the caller; any other stops the engine."""
        return self._loop.call(lambda: function(self._loop.awake() if wake else self._resources.core))

    def close(self) -> None:
        """Ends after the step that is running, unless that hangs. Open requests get an error. The cache is saved."""
        with self.conversations.closing():
            self._loop.close()

    def abandon(self, reason: str) -> None:
        """Open requests get an error now, since the step that is running may never end."""
        self._loop.abandon(reason)

    @property
    def _core(self) -> EngineCore | None:
        return self._resources.core
