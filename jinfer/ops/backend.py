"""Which kernels run the operations."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import psutil

from jinfer.errors import RequestError
from jinfer.ops import cpu
from jinfer.weights.formats import Format

REFERENCE = "reference"


@dataclass(frozen=True)
class Backend:
    """`kernels` is a level of the native CPU kernels, or "reference" for plain JAX."""

    kernels: str = REFERENCE
    threads: int = 1

    @property
    def native(self) -> bool:
        return self.kernels != REFERENCE

    def has_kernels(self, *formats: Format) -> bool:
        return self.native and all(cpu.has_format(format.id) for format in formats)

    def with_threads(self, threads: int) -> "Backend":
        return replace(self, threads=min(threads, _usable_processors())) if threads > 0 else self

    def kernel(self, name: str) -> Callable[..., Sequence[Any]]:
        """`cpu.call`, given all before its inputs."""
        return functools.partial(cpu.call, name, self.kernels, self.threads)


def _usable_processors() -> int:
    """Threads beyond these could only take turns."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_backend(threads: int = -1) -> Backend:
    """The fastest kernels for JAX's default device, unless JINFER_KERNELS names others."""
    available = (*cpu.levels(), REFERENCE) if jax.default_backend() == "cpu" else (REFERENCE,)
    kernels = os.environ.get("JINFER_KERNELS") or available[0]
    if kernels not in available:
        raise RequestError(f"JINFER_KERNELS is {kernels!r}, but this machine runs only {', '.join(available)}")
    usable = _usable_processors()
    return Backend(kernels, min(usable, threads if threads > 0 else psutil.cpu_count(logical=False) or usable))
