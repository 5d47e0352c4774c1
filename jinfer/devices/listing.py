"""Describes every device that --device could name. A GPU that its driver lists is not started for this."""

from collections.abc import Iterator

import jax
import psutil

from jinfer.devices import runtime
from jinfer.devices.devices import free_host_bytes
from jinfer.devices.gpus import GPU, find_gpus, unused_bytes
from jinfer.devices.names import HOST


def describe_devices() -> Iterator[str]:
    gpus = find_gpus()
    runtime.start([], with_accelerators=not gpus)
    yield from map(_describe, gpus or runtime.accelerators())
    count = len(jax.local_devices(backend="cpu"))
    if count > 1:
        yield from (f"CPU{number}: a virtual device, which shares the processors and memory" for number in range(count))
    yield f"{HOST}: this machine's processors{_memory(psutil.virtual_memory().total, free_host_bytes())}"


def _describe(gpu: GPU) -> str:
    line = f"{gpu.name}: {gpu.model}"
    if gpu.address:
        line += f", PCI {gpu.address}"
    if gpu.total_bytes:
        line += _memory(gpu.total_bytes, unused_bytes(gpu))
    reason = runtime.why_cannot_start(gpu)
    if reason:
        line += f"; cannot be used: {reason}"
    return line


def _memory(total: int, free: int | None) -> str:
    return f" ({total >> 20} MiB)" if free is None else f" ({total >> 20} MiB, {free >> 20} MiB free)"
