"""Says where a GPU's time goes, by kernel, from JAX's profiler."""

import collections
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jinfer.backends.isolation import Result


def kernel_times(run: Callable[[], Any], steps: int) -> Result:
    """For each kernel, its launches and microseconds in one of the `steps` that `run` makes, the slowest first."""
    launches: collections.Counter[str] = collections.Counter()
    nanoseconds: collections.Counter[str] = collections.Counter()
    for event in gpu_events(run):
        name = event.name.removesuffix("_mosaic_gpu_kernel")
        if name == event.name:
            name = "copies" if name.startswith("Mem") else "XLA's kernels"
        launches[name] += 1
        nanoseconds[name] += event.duration_ns
    return {name: [round(launches[name] / steps, 1), round(ns / steps / 1e3)] for name, ns in nanoseconds.most_common()}


def gpu_events(run: Callable[[], Any]) -> list[Any]:
    """The kernels and copies that `run` starts."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    streams = [line for plane in planes if "GPU" in plane.name for line in plane.lines if "Stream" in line.name]
    return [event for stream in streams for event in stream.events]
