"""Which kernels run the operations."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import psutil

from jinfer.errors import RequestError
from jinfer.ops import cpu
from jinfer.ops.gpu.catalogue import Kernel, exists
from jinfer.weights.formats import Format
from pallas_kernels.target import Target

log = logging.getLogger(__name__)

REFERENCE, PALLAS, INTERPRET = "reference", "pallas", "interpret"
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
    """What the Pallas kernels are built for on an accelerator. If they cannot run there, the log says why."""
    capability = str(getattr(device, "compute_capability", ""))  # such as 8.6, or gfx1100 on AMD's cards
    if not capability[:1].isdigit() or float(capability) < 7.5:
        reason = "jinfer's GPU kernels are for NVIDIA cards from the RTX 20 series on"
    elif not _HAS_PALLAS:
        reason = f"jinfer's GPU kernels need JAX 0.11.2 or later, and so Python 3.12, but this is JAX {jax.__version__}"
    else:
        return Target(capability=round(10 * float(capability)))
    log.warning("%s will be slow: %s", device.device_kind, reason)
    return None
