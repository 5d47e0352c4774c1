"""Lets the processes of a check share the GPU while they compile, and gives it to one at a time for timing."""

import contextlib
import fcntl
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def shared() -> Iterator[None]:
    """No other process is timed meanwhile."""
    fcntl.flock(_lock_file(), fcntl.LOCK_SH)
    try:
        yield
    finally:
        fcntl.flock(_lock_file(), fcntl.LOCK_UN)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside `shared`: waits until every other process has ended, or waits likewise."""
    fcntl.flock(_lock_file(), fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(_lock_file(), fcntl.LOCK_SH)


@functools.cache
def _lock_file() -> IO[str]:
    return (Path(os.environ["JINFER_CACHE"]) / "gpu.lock").open("a")
