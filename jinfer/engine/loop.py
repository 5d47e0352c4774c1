"""The engine's thread: it runs step after step, sleeps and wakes, and ends when it is closed or something fails."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from jinfer.engine import faults
from jinfer.engine.core import EngineCore
from jinfer.engine.input_queue import Arrival, Call, InputQueue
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
_LAST_SECONDS = 5  # for a device that has failed to give back its memory
_WATCH_SECONDS = 1.0  # between two looks at the files, while there is no work


class EngineLoop:
    """Any thread may use `call`, `close` and `abandon`. It sleeps only if the `origin` can reload."""

    def __init__(
        self,
        resources: EngineResources,
        input_queue: InputQueue,
        plan: Plan,
        options: EngineOptions,
        origin: Origin | None,
    ) -> None:
        self._resources, self._input_queue, self._plan, self._options = resources, input_queue, plan, options
        self._origin = origin if origin and origin.can_reload else None
        self.failure: str | None = None
        self._used = time.monotonic()  # when it last had work
        self._is_abandoned, self._is_over = False, threading.Event()
        self.watchdog = Watchdog(options.step_timeout, self._report_hang)
        self.thread = threading.Thread(target=self._live, name="jinfer-engine", daemon=True)
        self.thread.start()

    def call(self, function: Callable[[], T]) -> T:
        """Runs it on the engine's thread, with every step settled, and waits for it."""
        if threading.current_thread() is self.thread:
            raise JinferError("the engine's thread cannot wait for itself")
        self._input_queue.put(call := Call(function))
        result: T = call.result()
        return result

    def close(self) -> None:
        self._input_queue.close()
        if threading.current_thread() not in (self.thread, self.watchdog.thread):
            self._is_over.wait()
            if not self._is_abandoned:
                self.thread.join()

    def abandon(self, reason: str) -> None:
        self._is_abandoned = True
        self._fail(reason)
        self._is_over.set()

    def sleep(self) -> None:
        if self._origin is None:
            raise RequestError(SLEEPLESS)
        if self._resources.core and (count := len(self._input_queue.open())):
            raise BusyError(f"the model cannot sleep while requests are open ({count} now); try again later")
        self._resources.sleep()

    def awake(self) -> EngineCore:
        """Wakes it if need be. Either way, the idle time starts anew."""
        steps = self._resources.core
        if steps is None:
            assert self._origin
            steps = self._resources.wake(self._origin)
        self._used = time.monotonic()
        return steps

    def _live(self) -> None:
        try:
            self._serve()
        except Exception as error:
            log.debug("the engine failed", exc_info=True)
            self._fail(self._reason_for(error))
            self.watchdog.seconds = min(self.watchdog.seconds or _LAST_SECONDS, _LAST_SECONDS)
        self.watchdog.beat()
        with contextlib.suppress(Exception):  # a device that has failed may fail again
            self._resources.release()
        self.watchdog.close()
        self._is_over.set()

    def _reason_for(self, error: Exception) -> str:
        """A changed file explains any error, so no device is blamed for it."""
        try:
            self._resources.check_files()
        except ModelError as change:
            return str(change)
        return faults.of_error(error, self._plan, self._resources.meshes, self._trails())

    def _fail(self, reason: str) -> None:
        if self._input_queue.stopped and not self.failure:  # it is closing, so no request will hear of it
            log.warning(reason)
        self.failure = self.failure or reason
        self._input_queue.stop(reason)

    def _serve(self) -> None:
        while (arrivals := self._input_queue.take(self._rest())) is not None:
            self.watchdog.beat()
            self._resources.check_files()  # a step on a file that has been cut short would kill the process
            for is_call, run in itertools.groupby(arrivals, lambda arrival: isinstance(arrival, Call)):
                (self._answer if is_call else self._admit)(list(run))
            if self._advance():
                self._used = time.monotonic()
            elif self._patience() == 0:
                self._resources.sleep()
        if not self._input_queue.stopped:
            self.watchdog.beat()
            self._settle()
        if not self._input_queue.stopped:
            self._input_queue.stop(_CLOSED)
            self._resources.save()

    def _advance(self) -> bool:
        if not (steps := self._resources.core) or steps.idle:
            return False
        steps.advance()
        return True

    def _settle(self) -> None:
        if steps := self._resources.core:
            steps.settle()

    def _rest(self) -> float | None:
        """How long to wait for an arrival."""
        if (steps := self._resources.core) and not steps.idle:
            return 0
        self.watchdog.rest()
        if not steps:
            return None
        patience = self._patience()
        return _WATCH_SECONDS if patience is None else min(patience, _WATCH_SECONDS)

    def _patience(self) -> float | None:
        """The seconds until it falls asleep."""
        seconds = self._options.sleep_idle_seconds
        if seconds < 0 or not (self._origin and self._resources.core):
            return None
        return max(0.0, self._used + seconds - time.monotonic())

    def _admit(self, arrivals: list[Arrival]) -> None:
        sequences = [arrival for arrival in arrivals if isinstance(arrival, Sequence)]
        try:
            self.awake().scheduler.add(*sequences)
        except UnavailableError as error:
            for sequence in sequences:
                self._input_queue.end(sequence, UnavailableError(str(error)))

    def _answer(self, arrivals: list[Arrival]) -> None:
        self._settle()
        for call in (arrival for arrival in arrivals if isinstance(arrival, Call) and not self._input_queue.stopped):
            self.watchdog.beat()
            try:
                self._input_queue.end(call, call.function())
            except DeviceError:
                raise
            except (JinferError, OSError) as error:
                self._input_queue.end(call, error.with_traceback(None))  # whose frames would keep the pools from sleep

    def _report_hang(self) -> None:
        what = "a step" if self._resources.core else "waking or falling asleep"
        cause = f"{what} has made no progress for {self.watchdog.seconds:g} s (--step-timeout)"
        self.abandon(faults.of_hang(cause, self._plan, self._resources.meshes, self._trails()))

    def _trails(self) -> list[StepTrace]:
        return steps.trails() if (steps := self._resources.core) else []
