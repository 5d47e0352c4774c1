"""Ctrl-C, SIGTERM and SIGHUP unwind the main thread, so that half-written files are removed."""

import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType

RETRY_SECONDS = 0.05
ECHO_SECONDS = 0.2  # `timeout`, a wrapper or a closing terminal may send one signal twice
_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Signalled(KeyboardInterrupt):
    """Raised in the main thread when a signal comes. Its argument is the signal's number."""


def unwind_on_signals() -> None:
    for number in _ENDING:
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            signal.signal(number, _unwind)
    sys.unraisablehook = _recover


def stop_on_signals(on_first: Callable[[], None], on_repeat: Callable[[signal.Signals], None]) -> None:
    """Makes the signals call these functions from now on, in place of unwinding."""
    first: float | None = None

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            on_first()
        elif time.monotonic() - first > ECHO_SECONDS:
            on_repeat(signal.Signals(number))

    for number in _ENDING:
        if signal.getsignal(number) is _unwind:
            signal.signal(number, handle)


def _unwind(number: int, frame: FrameType | None) -> None:
    """Raises Signalled, after any import has finished, since an extension would turn it into an ImportError."""
    if not any("<frozen importlib" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
        raise Signalled(number)
    _retry(number)


def _recover(lost: "sys.UnraisableHookArgs") -> None:
    """Raises a lost signal again. Python drops what a finalizer, or JAX's garbage collection callback, raises."""
    if isinstance(lost.exc_value, Signalled):
        _retry(lost.exc_value.args[0])
    else:
        sys.__unraisablehook__(lost)


def _retry(number: int) -> None:
    signal.signal(signal.SIGALRM, lambda _, frame: _unwind(number, frame))
    signal.setitimer(signal.ITIMER_REAL, RETRY_SECONDS)
