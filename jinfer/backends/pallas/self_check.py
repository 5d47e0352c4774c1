"""Decides which Pallas kernels may run: those that have matched the reference on this GPU, with these versions."""

import contextlib
import hashlib
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

import jinfer.backends
import jinfer.ops
import pallas_kernels
from jinfer.backends.base import usable_processors
from jinfer.backends.isolation import Result, environment_for, run_apart
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.options.model import cache_folder
from pallas_kernels.target import Target

log = logging.getLogger(__name__)

_SECONDS = 180  # for one kernel, with the start of its process
_MOST_PROCESSES = 4  # each has a CUDA context, which takes a few hundred MB of the GPU


def prove(kernels: Sequence[Kernel], backend_name: str, target: Target, device: Any = None) -> frozenset[Kernel]:
    """Returns the kernels that match the reference on the device. Each new one is tried in another process.

    Only a pass is remembered, since a failure may come from a GPU that was full or busy at the time.
    """
    device = device or jax.local_devices()[0]
    folder = cache_folder() / "checked" / _cache_key(target, device)
    passed = {kernel for kernel in kernels if (folder / str(kernel)).exists()}
    new = [str(kernel) for kernel in kernels if kernel not in passed]
    if new:
        log.info("checking %d GPU kernels against the reference, once for this GPU", len(new))
    environment = environment_for([device]) | {"JINFER_KERNELS": backend_name}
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
    """Shares the trials among processes, because compiling takes most of their time and uses one core."""
    count = min(_MOST_PROCESSES, usable_processors())

    def try_share(first: int) -> list[tuple[str, Result]]:
        return list(run_apart("jinfer.backends.trials", names[first::count], _SECONDS, environment))

    with ThreadPoolExecutor(count) as pool:
        return [outcome for share in pool.map(try_share, range(count)) for outcome in share]


def _cache_key(target: Target, device: Any) -> str:
    """Hashes all that a trial's result depends on: the GPU, the versions, the kernels and the references."""
    driver = Path("/proc/driver/nvidia/version")
    versions = jax.__version__, device.client.platform_version, driver.read_text() if driver.exists() else ""
    digest = hashlib.sha256(repr((device.device_kind, target, versions)).encode())
    for package in (pallas_kernels, jinfer.backends, jinfer.ops):
        for source in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
