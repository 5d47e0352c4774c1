"""Knows every back end, and chooses one for a device. Other packages reach a particular back end only through it."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import psutil

from jinfer.backends import cpu
from jinfer.backends.base import REFERENCE, ReferenceBackend, usable_processors
from jinfer.backends.cpu.backend import CpuBackend
from jinfer.backends.pallas import requirements
from jinfer.backends.pallas.backend import INTERPRET, PALLAS, PallasBackend
from jinfer.errors import RequestError
from jinfer.ops.backend import Backend
from pallas_kernels.target import Target


def choose_backend(threads: int = -1, device: Any = None) -> Backend:
    """Returns the fastest back end for one of JAX's devices, by default its first, unless JINFER_KERNELS names one."""
    device = device or jax.local_devices()[0]
    wanted = os.environ.get("JINFER_KERNELS")
    if threads <= 0:
        threads = psutil.cpu_count(logical=False) or usable_processors()
    if wanted == REFERENCE:
        return ReferenceBackend().with_threads(threads)
    if wanted == INTERPRET and requirements.HAS_PALLAS:
        return PallasBackend(target=Target(interpret=True)).with_threads(threads)
    available = available_backends(device)
    for backend in available:
        if not wanted or backend.name == wanted:
            return backend.with_threads(threads)
    names = ", ".join(backend.name for backend in available)
    raise RequestError(f"JINFER_KERNELS is {wanted!r}, but this machine runs only {names}")


def available_backends(device: Any) -> list[Backend]:
    """Lists the back ends that run on one of JAX's devices, fastest first."""
    backends: list[Backend] = []
    if device.platform == "cpu":
        backends += [CpuBackend(level=level) for level in cpu.levels()]
    elif target := requirements.target_of(device):
        backends.append(PallasBackend(target=target))
    return [*backends, ReferenceBackend()]


def assumed_backend() -> Backend:
    """Returns the back end of a GPU that is only imagined, to plan for it."""
    return PallasBackend(target=Target())


def backend_from_json(fields: Mapping[str, Any], threads: int = 1) -> Backend:
    """Rebuilds the back end that another host has described with `to_json`."""
    if fields["name"] == REFERENCE:
        return ReferenceBackend(threads=threads)
    if fields["name"] in (PALLAS, INTERPRET):
        return PallasBackend.from_json(fields, threads)
    return CpuBackend(level=fields["name"], threads=threads)


def has_gpu_kernels(capability: int) -> bool:
    """Tells whether any back end has kernels for NVIDIA's GPUs of this compute capability, such as 86."""
    return capability >= requirements.LEAST_CAPABILITY


def cuda_advice() -> str:
    """Says what to install for an NVIDIA GPU, and how to do without it."""
    return requirements.cuda_advice()


def finished_calls() -> int:
    """Counts this process's kernel calls, in the back ends that keep such a count."""
    return cpu.finished_calls()


def free_scratch() -> None:
    """Frees the memory that any back end keeps from one call to the next."""
    cpu.free_scratch()
