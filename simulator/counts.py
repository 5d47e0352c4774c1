"""Reads what the simulated driver has counted. Each process of a run keeps its counts in a file of its own.

`kernels` includes those inside CUDA graphs, but no collectives. A collective counts once for all its GPUs, with the
bytes of one GPU's input. `graph_updates` counts the nodes of executable graphs that were given new parameters, `fills`
counts memsets, and `synchronisations` counts the waits for a stream, an event or a context.
"""

import os
import struct
from collections import Counter
from pathlib import Path
from typing import Any

RECORD = struct.Struct("120sq")  # as in driver/run.cc
TOTALS = (
    "kernels",
    "graph_launches",
    "graph_updates",
    "graph_captures",
    "graph_instantiations",
    "copies",
    "bytes_to_gpu",
    "bytes_to_host",
    "bytes_between_gpus",
    "bytes_within_gpus",
    "fills",
    "all_reduces",
    "all_gathers",
    "bytes_in_collectives",
    "allocations",
    "bytes_released_by_pools",
    "host_callbacks",
    "synchronisations",
    "modules",
)
MEMORY = ("bytes_in_use", "bytes_held", "peak_bytes_in_use")


def read_counts(run: Path, command: int, gpus: int) -> dict[str, Any]:
    """Returns a run's totals. `command` is the id of its first process, whose own counts are given as well."""
    own = _read(run / f"{command}.counts")
    files = list(run.glob("*.counts"))
    everything: Counter[str] = Counter()
    for file in files:
        everything.update(_read(file))
    memory = [{name: own[f"memory/{gpu}/{name}"] for name in MEMORY} for gpu in range(gpus)]
    return _totals(everything) | {"processes": len(files), "command": _totals(own) | {"memory": memory}}


def own_counts() -> dict[str, Any]:
    """Returns the counts so far of the calling process, which must be running on the simulator."""
    gpus = len(os.environ["GPU_SIM_GPUS"].splitlines())
    return read_counts(Path(os.environ["GPU_SIM_RUN"]), os.getpid(), gpus)["command"]


def _read(file: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    if file.exists():
        for name, value in RECORD.iter_unpack(file.read_bytes()):
            if not name[0]:
                break
            counts[name.rstrip(b"\0").decode()] += value
    return counts


def _totals(counts: Counter[str]) -> dict[str, Any]:
    prefix = "kernels_by_name/"
    by_name = {name.removeprefix(prefix): value for name, value in counts.most_common() if name.startswith(prefix)}
    return {name: counts[name] for name in TOTALS} | {"kernels_by_name": by_name}
