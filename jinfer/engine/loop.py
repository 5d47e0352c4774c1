"""The engine's thread, and the queue through which other threads reach it."""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jinfer.engine import faults
from jinfer.engine.core import EngineCore
from jinfer.engine.masks import MaskThread
from jinfer.engine.resources import EngineResources, Origin
from jinfer.engine.sequence import Sequence
from jinfer.engine.watchdog import Watchdog
from jinfer.errors import BusyError, DeviceError, JinferError, ModelError, RequestError, UnavailableError
from jinfer.executor.model_runner import StepTrace
from jinfer.options.engine import EngineOptions
from jinfer.planner.plan import Plan

log = logging.getLogger(__name__)

T = TypeVar("T")

SLEEPLESS = "a model on several hosts cannot sleep, since they would have to load it again in step"
_CLOSED = "the model has been closed"
_RELEASE_SECONDS = 5  # how long a device that has failed may take to give back its memory
_FILE_CHECK_SECONDS = 1.0  # between two checks of the model's files, while there is no work


@dataclass(eq=False)
class Call:
    """A function to run on the engine's thread. Only the first outcome that is delivered counts."""

    function: Callable[[], Any]
    _outcomes: queue.SimpleQueue[Any] = field(default_factory=queue.SimpleQueue)

    def deliver(self, outcome: Any) -> None:
        self._outcomes.put(outcome)

    def result(self) -> Any:
        """Waits for the outcome, and raises it if it is an error."""
        outcome = self._outcomes.get()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


Input = Sequence | Call


class InputQueue:
    """Carries sequences and calls to the engine's thread, and tracks each until it ends, so that all can be failed."""

    def __init__(self) -> None:
        self.stopped: str | None = None  # why the engine has ended
        self._queue: queue.SimpleQueue[Input | None] = queue.SimpleQueue()
        self._open: dict[Input, None] = {}
        self._lock = threading.Lock()  # nothing enters once `stopped` is set

    def open_sequences(self) -> list[Sequence]:
        return [item for item in list(self._open) if isinstance(item, Sequence) and not item.cancelled]

    def put(self, item: Input, limit: int | None = None) -> None:
        """Queues an item, unless `limit` sequences are open already."""
        with self._lock:
            if self.stopped:
                raise UnavailableError(self.stopped)
            if limit is not None and len(self._open) >= limit and len(self.open_sequences()) >= limit:
                raise BusyError(f"the queue is full, with {limit} requests running or waiting; try again later")
            self._open[item] = None
            self._queue.put(item)

    def take(self, timeout: float | None) -> list[Input] | None:
        """Returns what has arrived, after waiting up to `timeout` for the first. None tells the engine to end."""
        items: list[Input] = []
        while (timeout != 0 and not items) or not self._queue.empty():
            try:
                item = self._queue.get(timeout=timeout)
            except queue.Empty:
                break
            if item is None:
                return None
            items.append(item)
        return None if self.stopped else items

    def remove(self, item: Input) -> None:
        self._open.pop(item, None)

    def finish(self, item: Input, outcome: Any) -> None:
        self.remove(item)
        item.deliver(outcome)

    def close(self) -> None:
        self._queue.put(None)

    def stop(self, reason: str) -> None:
        """Ends all that is open with an error, and refuses whatever comes later."""
        with self._lock:
            self.stopped = self.stopped or reason
            ended = self._open
            self._open = {}
        self.close()
        for item in list(ended):
            item.deliver(UnavailableError(self.stopped))


class EngineLoop:
    """The thread that runs `EngineCore.step`. It sleeps and wakes, and ends when it is closed or something fails.

    Any thread may use `call`, `close` and `abandon`. It sleeps only if the `origin` can reload the weights.
    """

    def __init__(
        self,
        resources: EngineResources,
        input_queue: InputQueue,
        plan: Plan,
        options: EngineOptions,
        origin: Origin | None,
    ) -> None:
        self.failure: str | None = None
        self._resources = resources
        self._input_queue = input_queue
        self._plan = plan
        self._options = options
        self._origin = origin if origin and origin.can_reload else None
        self._last_used = time.monotonic()
        self._beats = 0  # pieces of work begun
        self._is_idle = True
        self._is_abandoned = False
        self._ended = threading.Event()
        self.watchdog = Watchdog(options.step_timeout, self._heartbeat, self._report_hang)
        self.thread = threading.Thread(target=self._run, name="jinfer-engine", daemon=True)
        self.thread.start()

    def call(self, function: Callable[[], T]) -> T:
        """Runs a function on the engine's thread, with no batch in flight, and waits for its result."""
        if threading.current_thread() is self.thread:
            raise JinferError("the engine's thread cannot wait for itself")
        call = Call(function)
        self._input_queue.put(call)
        result: T = call.result()
        return result

    def close(self) -> None:
        """Ends the engine and waits for that, except on its own threads, where the garbage collector may call it."""
        self._input_queue.close()
        caller = threading.current_thread()
        if caller not in (self.thread, self.watchdog.thread) and not isinstance(caller, MaskThread):
            self._ended.wait()
            if not self._is_abandoned:
                self.thread.join()

    def abandon(self, reason: str) -> None:
        """Fails all open requests at once, without waiting for a thread that may hang."""
        self._is_abandoned = True
        self._fail(reason)
        self._ended.set()

    def sleep(self) -> None:
        if self._origin is None:
            raise RequestError(SLEEPLESS)
        count = len(self._input_queue.open_sequences())
        if self._resources.core and count:
            raise BusyError(f"the model cannot sleep while requests are open ({count} now); try again later")
        self._resources.sleep()

    def wake(self) -> EngineCore:
        """Returns the core, after waking the engine if it sleeps. Either way, the idle time starts anew."""
        core = self._resources.core
        if core is None:
            assert self._origin
            core = self._resources.wake(self._origin)
        self._last_used = time.monotonic()
        return core

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            log.debug("the engine failed", exc_info=True)
            self._fail(self._reason_for(error))
            self.watchdog.seconds = min(self.watchdog.seconds or _RELEASE_SECONDS, _RELEASE_SECONDS)
        self._beat()
        with contextlib.suppress(Exception):  # a device that has failed may fail again
            self._resources.release()
        self.watchdog.close()
        self._ended.set()

    def _serve(self) -> None:
        """The main loop. It has no variable that refers to the core, which would keep the KV cache during a sleep."""
        while (items := self._take_inputs()) is not None:
            self._beat()
            self._check_files()
            for is_call, run in itertools.groupby(items, lambda item: isinstance(item, Call)):
                if is_call:
                    self._run_calls([item for item in run if isinstance(item, Call)])
                else:
                    self._add_sequences([item for item in run if isinstance(item, Sequence)])
            if self._resources.core and not self._resources.core.is_idle:
                self._resources.core.step()
                self._last_used = time.monotonic()
            elif self._seconds_until_sleep() == 0:
                self._resources.sleep()
        if not self._input_queue.stopped:
            self._beat()
            self._read_batches()
        if not self._input_queue.stopped:
            self._input_queue.stop(_CLOSED)
            self._resources.save()

    def _take_inputs(self) -> list[Input] | None:
        """Returns what has arrived. An idle engine waits, until it must check its files or fall asleep."""
        if self._resources.core and not self._resources.core.is_idle:
            return self._input_queue.take(timeout=0)
        self._is_idle = True
        if not self._resources.core:
            return self._input_queue.take(timeout=None)
        seconds = self._seconds_until_sleep()
        return self._input_queue.take(_FILE_CHECK_SECONDS if seconds is None else min(seconds, _FILE_CHECK_SECONDS))

    def _seconds_until_sleep(self) -> float | None:
        seconds = self._options.sleep_idle_seconds
        if seconds < 0 or not (self._origin and self._resources.core):
            return None
        return max(0.0, self._last_used + seconds - time.monotonic())

    def _add_sequences(self, sequences: list[Sequence]) -> None:
        try:
            self.wake().add(*sequences)
        except UnavailableError as error:
            for sequence in sequences:
                self._input_queue.finish(sequence, UnavailableError(str(error)))

    def _run_calls(self, calls: list[Call]) -> None:
        self._read_batches()
        for call in calls:
            if self._input_queue.stopped:
                return
            self._beat()
            try:
                self._input_queue.finish(call, call.function())
            except DeviceError:
                raise
            except (JinferError, OSError) as error:
                # The traceback's frames would keep the KV cache during a sleep.
                self._input_queue.finish(call, error.with_traceback(None))

    def _read_batches(self) -> None:
        if self._resources.core:
            self._resources.core.read_batches()

    def _check_files(self) -> None:
        """Raises if a mapped file has changed. A step on one that has been truncated would kill the process."""
        if self._resources.core:
            self._resources.core.check_files()

    def _beat(self) -> None:
        self._beats += 1
        self._is_idle = False

    def _heartbeat(self) -> int | None:
        return None if self._is_idle else self._beats

    def _reason_for(self, error: Exception) -> str:
        """Explains a failure. A changed file explains any error, so then no device is blamed."""
        try:
            self._check_files()
        except ModelError as change:
            return str(change)
        return faults.describe_error(error, self._plan, self._resources.meshes, self._traces())

    def _report_hang(self) -> None:
        what = "a step" if self._resources.core else "waking or falling asleep"
        cause = f"{what} has made no progress for {self.watchdog.seconds:g} s (--step-timeout)"
        self.abandon(faults.describe_hang(cause, self._plan, self._resources.meshes, self._traces()))

    def _fail(self, reason: str) -> None:
        if self._input_queue.stopped and not self.failure:  # it is closing, so no request will hear of it
            log.warning(reason)
        self.failure = self.failure or reason
        self._input_queue.stop(reason)

    def _traces(self) -> list[StepTrace]:
        core = self._resources.core
        return core.traces() if core else []
