"""Each engine lives in a process of its own, so that its threads and its memory are its own."""

import contextlib
import functools
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

_engine: Any = None  # in the other process


class Remote:
    """Has the methods of the engine."""

    def __init__(self, process: ProcessPoolExecutor) -> None:
        self._process = process

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments: self._process.submit(_call, method, *arguments).result()


@contextlib.contextmanager
def apart(kind: type, *arguments: Any, **keywords: Any) -> Iterator[Remote]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_make, functools.partial(kind, *arguments, **keywords)).result()
        yield Remote(process)


def peak_bytes() -> int:
    """Of this process. `getrusage` would count that of its parent too."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _make(make: Callable[[], Any]) -> None:
    global _engine
    _engine = make()


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)
