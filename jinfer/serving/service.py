"""Holds the state that the gRPC and HTTP servers share. It exists before the model does, and imports no JAX."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from jinfer.errors import UnavailableError
from jinfer.options.server import ServerOptions
from jinfer.serving.auth import ApiKeys, current_owner

if TYPE_CHECKING:
    from jinfer.engine.engine import Engine
    from jinfer.frontend.input_processor import InputProcessor

T = TypeVar("T")


class Service:
    """Tracks readiness, open requests and sleep. `model` is the name that clients see if no alias is set."""

    def __init__(self, options: ServerOptions, model: str) -> None:
        self.options = options
        self.model_names = options.alias or (model,)
        self.keys = ApiKeys(options)
        self._input_processor: InputProcessor | None = None
        self.is_stopping = False  # new requests are refused
        self.is_unloaded = False  # a client has put the model to sleep
        self._is_waking = False
        self._deadlines: set[asyncio.Timeout] = set()  # one for each open request
        # An action may take minutes, so it must not hold a thread that requests need.
        self._actions = ThreadPoolExecutor(1, "jinfer-actions")

    @property
    def ready(self) -> bool:
        return self._input_processor is not None and not (self._input_processor.engine.stopped or self.is_stopping)

    @property
    def input_processor(self) -> "InputProcessor":
        """Gives the input processor, or raises UnavailableError with the reason why the service is not ready."""
        if self._input_processor is None:
            raise UnavailableError("Loading model")
        if reason := self._input_processor.engine.stopped:
            raise UnavailableError(reason)
        if self.is_stopping:
            raise UnavailableError("the server is shutting down")
        return self._input_processor

    @property
    def open_requests(self) -> int:
        return len(self._deadlines)

    def set_ready(self, input_processor: "InputProcessor") -> None:
        """Starts to accept requests, once the model has loaded."""
        input_processor.engine.conversations.give_version_1_to(self.keys.first_owner)
        self._input_processor = input_processor

    @contextlib.asynccontextmanager
    async def track_request(self) -> AsyncIterator["InputProcessor"]:
        """Counts a request as open. A shutdown waits for it, until `abort_requests` raises UnavailableError here."""
        input_processor = self.input_processor.for_owner(current_owner.get())
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield input_processor
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            if not deadline.expired():
                raise
            late = f"this request did not end within {self.options.drain_seconds:g} s (--drain-seconds)"
            raise UnavailableError(f"the server is shutting down, and {late}") from None

    def abort_requests(self) -> None:
        """Ends all open requests, without waiting for a step of the engine. Call it in the event loop."""
        for deadline in self._deadlines:
            deadline.reschedule(0)

    async def run_action(self, action: Callable[[], T]) -> T:
        """Runs a call that blocks on the engine, such as a sleep or a slot's save. Such calls run one at a time."""
        return await asyncio.get_running_loop().run_in_executor(self._actions, action)

    def unload(self, engine: "Engine") -> None:
        self.is_unloaded = True  # set first, so that a request that comes meanwhile waits for the wake
        try:
            engine.sleep()
        except Exception:
            self.is_unloaded = False
            raise

    def load(self, engine: "Engine") -> None:
        self._is_waking = True
        try:
            engine.wake()
        finally:
            self._is_waking = False
        self.is_unloaded = False

    async def wake_if_asleep(self, engine: "Engine") -> None:
        """Wakes the engine before a request is submitted.

        Submitting would wake it too, but a stream would then have sent its status before it heard of a failure.
        """

        def is_asleep() -> bool:
            return self.is_unloaded or engine.is_sleeping

        if is_asleep():
            await self.run_action(lambda: self.load(engine) if is_asleep() else None)

    def state(self, engine: "Engine") -> str:
        """Names the model's state, in llama-server's words."""
        if not engine.is_sleeping:
            return "loaded"
        if self._is_waking:
            return "loading"
        return "unloaded" if self.is_unloaded else "sleeping"
