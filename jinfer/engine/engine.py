"""The engine as its callers see it. A thread of its own, `EngineLoop`, owns the KV cache and runs the steps."""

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
from jinfer.engine.loop import EngineLoop, InputQueue
from jinfer.engine.request import Event, Request, is_last
from jinfer.engine.resources import EngineResources, Origin
from jinfer.engine.sequence import Sequence
from jinfer.engine.stats import Counters, Statistics, take_statistics
from jinfer.errors import ContextError, JinferError, RequestError
from jinfer.executor.compilation import cached_compilation
from jinfer.executor.dry import DryBreakers, TokenBytes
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
from jinfer.weights.file_watcher import FileWatcher

T = TypeVar("T")

DEFAULT_OPTIONS = EngineOptions()


class Engine:
    """Takes requests, and sends each its events. Any thread may call it."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        meshes: Mapping[DeviceGroup, DeviceMesh],
        encoder: VisionEncoder | None = None,
        options: EngineOptions = DEFAULT_OPTIONS,
        origin: Origin | None = None,
        conversations: ConversationStore | None = None,
    ) -> None:
        self.plan = plan
        self.meshes = meshes
        self.encoder = encoder
        self.max_queue: int | None = None  # a server sets it: with so many waiting, `submit` raises BusyError
        self._origin = origin
        self._model_context = longest_context(plan.header, origin.options if origin else ModelOptions())
        self.context = min(plan.request_context, self._model_context)
        self._input_queue = InputQueue()
        self._counters = Counters()
        self._token_bytes = TokenBytes(model.tokenizer)
        self._has_mrope = any(np.any(rope.axes) for rope in model.params.ropes)
        self.conversations = conversations or ConversationStore(plan, ModelOptions(), DEFAULT_OPTIONS, FileWatcher([]))
        self.conversations.call = self.call
        with cached_compilation():
            self._resources = EngineResources(
                model, plan, meshes, encoder, self.conversations, self._counters, self._input_queue.remove, origin
            )
        self.image_cache = self._resources.image_cache
        self._loop = EngineLoop(self._resources, self._input_queue, plan, options, origin)

    @property
    def model(self) -> Model:
        """The model. While the engine sleeps, its weights are only shapes."""
        return self._resources.model

    def check_length(self, count: int, *, needs_reply: bool = True) -> None:
        """Raises if a prompt of so many tokens is empty or does not fit."""
        if not count:
            raise RequestError("the prompt is empty")
        needed = count + 1 if needs_reply else count
        if needed > self.context:
            if self.context < self._model_context:
                raise ContextError(count, self.context)
            override = f"--override-kv {self.model.config.architecture}.context_length=int:N"
            advice = f"that is the model's trained length, so extend it with RoPE scaling or {override},"
            raise ContextError(count, self.context, advice)

    def check(self, request: Request) -> None:
        """Raises if the request cannot run."""
        self.check_length(len(request.prompt), needs_reply=request.logits_from is None)
        sampling = request.sampling
        vocab_size = self.model.config.vocab_size
        for token in itertools.chain(request.prompt, (token for token, _ in sampling.logit_bias)):
            if not 0 <= token < vocab_size:
                raise RequestError(f"token id {token} is outside the vocabulary of {vocab_size} tokens")
        if request.images and not self.image_cache:
            raise RequestError("images need a projector, and none is loaded; name one with --mmproj")
        if sampling.mirostat:
            raise RequestError("the model's file suggests Mirostat, which jinfer does not have; set mirostat to 0")
        banned = {token for token, bias in sampling.logit_bias if bias < -1e30}
        if sampling.ignore_eos:
            banned |= self.model.tokenizer.end_ids
        if len(banned) == vocab_size:
            raise RequestError("logit_bias bans every token")

    def submit(self, request: Request, deliver: Callable[[Event], object]) -> Sequence:
        """Queues a request. `deliver` gets its events on the engine's thread, so it must be quick and never raise."""
        self.check(request)
        if request.sampling.seed < 0:
            sampling = dataclasses.replace(request.sampling, seed=secrets.randbits(64))
            request = dataclasses.replace(request, sampling=sampling)
        sequence = self._make_sequence(request, deliver)
        limit = None
        if self.max_queue is not None and not request.is_further_choice:
            limit = self.plan.parallel + self.max_queue
        self._input_queue.put(sequence, limit)
        return sequence

    def run(self, request: Request) -> Iterator[Event]:
        """Submits a request and yields its events, of which the last may be an error. Dropping them cancels it."""
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        sequence = self.submit(request, events.put)
        try:
            while not is_last(event := events.get()):
                yield event
            yield event
        finally:
            sequence.cancelled = True

    def warm_up(self) -> None:
        """Runs a prefill, a decoding step and a draft before any request, so that a faulty device fails here."""
        sampling = Sampling(max_tokens=3 if self.plan.drafters else 2, cache_prompt=False, ignore_eos=True)
        if self.context > 2:
            try:
                list(self.run(Request((0, 0), sampling)))
            except KeyboardInterrupt:  # nobody has the engine yet, so nobody else could close it
                self.close()
                raise
        if self.stopped:
            raise JinferError(self.stopped)
        self._counters.reset()

    @property
    def stopped(self) -> str | None:
        """Why the engine has ended, if it has."""
        return self._input_queue.stopped

    def check_files(self) -> None:
        """Raises a ModelError if weights are in use from a file that has been written to."""
        if self._origin:
            self._origin.file_watcher.check_mapped()

    def statistics(self) -> Statistics:
        """Returns the counters and the state of the slots, without waiting for a step."""
        return take_statistics(self._counters, self._input_queue.open_sequences(), self.plan.parallel)

    @property
    def failure(self) -> str | None:
        """The reason for a failure or a hang, even for one while the engine was closing."""
        return self._loop.failure

    @property
    def is_sleeping(self) -> bool:
        return self._core is None and not self.stopped

    @property
    def stalled_seconds(self) -> float:
        """For how long the engine's work has shown no progress. It is 0 while there is none to do."""
        return self._loop.watchdog.stalled_seconds

    def sleep(self) -> None:
        """Gives the memory of the weights and the KV cache back. With requests open, it raises BusyError."""
        self._loop.call(self._loop.sleep)

    def wake(self) -> None:
        """Wakes the engine. If its memory or its files are not there, it raises UnavailableError and sleeps on."""
        self.call(lambda _: None)

    def call(self, function: Callable[[EngineCore | None], T], wake: bool = True) -> T:
        """Runs a function of the core on the engine's thread, with no batch in flight.

        Without `wake`, the function gets None from a sleeping engine, and the call does not count as use.
        A JinferError or an OSError comes back to the caller, and any other error stops the engine.
        """
        return self._loop.call(lambda: function(self._loop.wake() if wake else self._core))

    def close(self) -> None:
        """Ends the engine after the current step, unless that hangs. Open requests fail, and the cache is saved."""
        with self.conversations.closing():
            self._loop.close()

    def abandon(self, reason: str) -> None:
        """Fails the open requests now, since the step that is running may never end."""
        self._loop.abandon(reason)

    @property
    def _core(self) -> EngineCore | None:
        return self._resources.core

    def _make_sequence(self, request: Request, deliver: Callable[[Event], object]) -> Sequence:
        prompt = request.prompt
        sampling = request.sampling
        max_length = self.context
        if sampling.max_tokens >= 0:
            max_length = min(max_length, len(prompt) + sampling.max_tokens)
        boundaries: list[int] = []
        snapshot_positions: set[int] = set()
        if self.plan.snapshots and sampling.cache_prompt:
            interval = self.plan.snapshot_step
            boundaries = sorted(turn_boundaries(prompt, self.model.tokenizer))
            snapshot_positions = {*boundaries, *range(interval, len(prompt), interval)}
        return Sequence(
            request,
            deliver,
            list(prompt),
            max_length,
            snapshot_positions,
            boundaries,
            breakers=DryBreakers(self._token_bytes, sampling.breakers, prompt) if "dry" in sampling.chain else None,
            mrope=MropePositions(request.images) if request.images and self._has_mrope else None,
            logits_sent=len(prompt) if request.logits_from is None else request.logits_from,
        )
