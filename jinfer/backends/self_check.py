"""Decides which Pallas kernels may run: those that have matched the reference on this GPU, with these versions."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import pallas_kernels
from jinfer.backends.isolation import Result, environment_for, run_apart
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.ops.backend import Backend
from jinfer.options.model import cache_folder

log = logging.getLogger(__name__)

_SECONDS = 180  # for one kernel, with the start of its process
_MOST_PROCESSES = 4  # each has a CUDA context, which takes a few hundred MB of the GPU


def prove(kernels: Sequence[Kernel], backend: Backend, device: Any = None) -> frozenset[Kernel]:
    """Only a pass is remembered, since a failure may come from a GPU that was full or busy at the time."""
    device = device or jax.local_devices()[0]
    folder = cache_folder() / "checked" / _circumstances(backend, device)
    passed = {kernel for kernel in kernels if (folder / str(kernel)).exists()}
    if new := [str(kernel) for kernel in kernels if kernel not in passed]:
        log.info("checking %d GPU kernels against the reference, once for this GPU", len(new))
    environment = environment_for([device]) | {"JINFER_KERNELS": backend.kernels}
    if device.platform != "cpu":
        environment["JAX_PLATFORMS"] = "cuda,cpu"  # the reference runs on the CPU
    for name, result in _try_in_parallel(new, environment):
        if "error" in result:
            log.warning("the kernel %r failed its check and is not used: %s", name, result["error"])
            continue
        passed.add(Kernel.named(name))
        with contextlib.suppress(OSError):  # then it is checked again next time
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
    return frozenset(passed)


def _try_in_parallel(names: Sequence[str], environment: Mapping[str, str]) -> list[tuple[str, Result]]:
    """Compiling takes most of a trial's time, and uses one core."""
    count = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))

    def try_share(first: int) -> list[tuple[str, Result]]:
        return list(run_apart("jinfer.backends.trials", names[first::count], _SECONDS, environment))

    with ThreadPoolExecutor(count) as pool:
        return [outcome for share in pool.map(try_share, range(count)) for outcome in share]


def _circumstances(backend: Backend, device: Any) -> str:
    driver = Path("/proc/driver/nvidia/version")
    versions = jax.__version__, device.client.platform_version, driver.read_text() if driver.exists() else ""
    digest = hashlib.sha256(repr((device.device_kind, backend.target, versions)).encode())
    for package in (Path(pallas_kernels.__file__).parent, Path(__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
