"""Which kernels run the operations."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import psutil

from jinfer.backends import cpu
from jinfer.backends.pallas.catalogue import Kernel, exists
from jinfer.errors import JinferError, RequestError
from jinfer.weights.formats import Format
from pallas_kernels.target import Target

log = logging.getLogger(__name__)

REFERENCE, PALLAS, INTERPRET = "reference", "pallas", "interpret"
LEAST_CAPABILITY = 75  # of the RTX 20 series
_HAS_PALLAS = jax.__version_info__ >= (0, 11, 2)


@dataclass(frozen=True)
class Backend:
    """`kernels` is a level of the native CPU kernels, or one of the names above. The Pallas kernels have a `target`."""

    kernels: str = REFERENCE
    threads: int = 1
    target: Target | None = None
    proven: frozenset[Kernel] | None = None  # the Pallas kernels that may run; None allows all

    @property
    def native(self) -> bool:
        return self.kernels not in (REFERENCE, PALLAS, INTERPRET)

    def has_kernels(self, *formats: Format) -> bool:
        return self.native and all(cpu.has_format(format.id) for format in formats)

    def with_threads(self, threads: int) -> "Backend":
        return replace(self, threads=min(threads, _usable_processors())) if threads > 0 else self

    def kernel(self, name: str) -> Callable[..., Sequence[Any]]:
        """`cpu.call`, given all before its inputs."""
        return functools.partial(cpu.call, name, self.kernels, self.threads)

    def runs(self, kernel: Kernel) -> bool:
        """Whether this Pallas kernel is in use."""
        return self.target is not None and exists(kernel) and (self.proven is None or kernel in self.proven)


def _usable_processors() -> int:
    """Threads beyond these could only take turns."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_backend(threads: int = -1, device: Any = None) -> Backend:
    """The fastest kernels for one of JAX's devices, by default its first, unless JINFER_KERNELS names others."""
    device, wanted = device or jax.local_devices()[0], os.environ.get("JINFER_KERNELS")
    usable = _usable_processors()
    threads = min(usable, threads if threads > 0 else psutil.cpu_count(logical=False) or usable)
    if wanted == REFERENCE:
        return Backend(REFERENCE, threads)
    if wanted == INTERPRET and _HAS_PALLAS:
        return Backend(INTERPRET, threads, Target(interpret=True))
    target = None if device.platform == "cpu" else target_of(device)
    available = (*(cpu.levels() if device.platform == "cpu" else [PALLAS] if target else []), REFERENCE)
    if wanted and wanted not in available:
        raise RequestError(f"JINFER_KERNELS is {wanted!r}, but this machine runs only {', '.join(available)}")
    return Backend(wanted or available[0], threads, target)


@functools.cache
def target_of(device: Any) -> Target | None:
    """Gives what the Pallas kernels are built for on an accelerator, or None and a warning if it has no kernels.

    A GPU that lacks only a recent JAX is refused, unless JINFER_KERNELS asks for the reference.
    """
    version = str(getattr(device, "compute_capability", ""))  # such as 8.6, or gfx1100 on AMD's GPUs
    capability = round(10 * float(version)) if version[:1].isdigit() else 0
    if capability < LEAST_CAPABILITY:
        log.warning(
            "%s will be slow: jinfer's GPU kernels are for NVIDIA's GPUs from the RTX 20 series on", device.device_kind
        )
        return None
    if _HAS_PALLAS:
        return Target(capability=capability)
    if os.environ.get("JINFER_KERNELS") == REFERENCE:
        return None
    raise JinferError(
        f"{device.device_kind} cannot be used: its kernels need JAX 0.11.2 or later, but this is {jax.__version__}; "
        f"{cuda_advice()}"
    )


def cuda_advice() -> str:
    """Says what to install for an NVIDIA GPU, and how to do without it."""
    install = "install jinfer[cuda]"
    if sys.version_info < (3, 12):
        install += " on Python 3.12 or later"
    return f"{install}, or run on the CPU with --device CPU or JAX_PLATFORMS=cpu"
