"""Several GPUs: their links, tiny models in each split against one GPU, and the synthetic 27B's speed in each."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jinfer
from benchmarks.gpu import whole
from jinfer.backends.isolation import Result, serve
from jinfer.devices import link
from jinfer.devices.all_reduce_check import all_reduce
from jinfer.devices.devices import Device, find_machine, jax_device
from jinfer.options.devices import DeviceOptions

PLACEMENTS = {
    "layer": {"split_mode": "layer"},
    "tensor": {"split_mode": "tensor"},
    "experts": {"split_mode": "layer", "cpu_moe": True},
}
_CHAIN = 128  # all-reduces that wait for each other, as in a step of the 27B


def links(devices: tuple[Device, ...]) -> Result:
    """Whatever fails, the report has the GPUs."""
    result: Result = {device.name: ", ".join([str(device), *_pcie(device)]) for device in devices}
    try:
        link.check_all_reduce(devices)
        link.check_links([(device,) for device in devices])
    except jinfer.JinferError as error:
        return {"error": f"{error} {result}"}
    return result | {"NCCL_P2P_DISABLE": os.environ.get("NCCL_P2P_DISABLE", "unset")}


def traffic(devices: tuple[Device, ...]) -> Result:
    """Bandwidth is in bytes of one GPU's array."""
    link.check_all_reduce(devices)
    first, second, *_ = gpus = list(map(jax_device, devices))
    function, sharding = all_reduce(gpus)
    small, large = (jax.device_put(np.zeros((len(gpus), size), np.float32), sharding) for size in link.SIZES)
    block = jax.device_put(np.zeros(link.SIZES[1], np.float32), first)

    @jax.jit
    def chain(x: jax.Array) -> jax.Array:
        for _ in range(_CHAIN):
            x = function(jax.lax.optimization_barrier(x))
        return x

    return {
        "all-reduce microseconds": 1e6 * _seconds(lambda: chain(small)) / _CHAIN,
        "all-reduce GB/s": block.nbytes / _seconds(lambda: function(large)) / 1e9,
        "copy GB/s": block.nbytes / _seconds(lambda: jax.device_put(block, second)) / 1e9,
    }


def tiny(devices: tuple[Device, ...], placement: str) -> Result:
    """A layer split over like GPUs must give the first one's bits. The rest may differ as kernels do."""
    folder = Path(tempfile.mkdtemp(dir=os.environ["JINFER_CACHE"]))
    prompt = list(range(3, 250, 5))
    path = whole.drafting_model(folder, "moe-mtp")
    options = _options(devices, placement)
    logits = []
    for chosen in (options | whole.ONE_GPU | {"cpu_moe": False}, options):
        with jinfer.LLM(path, ctx_size=256, ubatch_size=32, spec_type="none", **chosen) as llm:
            logits.append(np.asarray(llm.logits(prompt)))
            used = {device.name for group in llm.plan.groups for device in group}
    distances = np.linalg.norm(logits[1] - logits[0], axis=1) / np.linalg.norm(logits[0], axis=1)
    is_exact = placement == "layer" and len({device.description for device in devices}) == 1
    result = {"distance from one GPU": float(distances.max() if is_exact else np.median(distances))}
    if not (result["distance from one GPU"] <= (0 if is_exact else 0.05) and used >= {d.name for d in devices}):
        return {"error": f"{result}, on {sorted(used)}"}
    return result | whole.check_drafts(folder, "moe-mtp", **options)


def speed(devices: tuple[Device, ...], placement: str) -> Result:
    """Of the Q6 mix, cut to the layers that fit one GPU."""
    path = Path(os.environ["JINFER_CACHE"]) / "27B.gguf"
    options = _options(devices, placement)
    if not path.exists():
        whole.write_27b(path, "Q6", min(device.free_bytes for device in devices))
    result = whole.time_27b(path, **options)
    result.pop("GB/s", None)  # which the report would hold against one GPU's
    return result


def _options(devices: tuple[Device, ...], placement: str) -> dict[str, Any]:
    return {"device": tuple(d.name for d in devices), "tensor_split": (1,) * len(devices)} | PLACEMENTS[placement]


def _pcie(device: Device) -> list[str]:
    """An idle GPU lowers its speed, but keeps its width."""
    folder = Path("/sys/bus/pci/devices") / device.address
    found = []
    for name in ("max_link_speed", "current_link_speed", "current_link_width") if device.address else ():
        with contextlib.suppress(OSError):
            found.append(f"{name.replace('_', ' ')} {(folder / name).read_text().strip()}")
    return found


def _seconds(run: Callable[[], jax.Array]) -> float:
    rounds = []
    for _ in range(8):
        start = time.perf_counter()
        run().block_until_ready()
        rounds.append(time.perf_counter() - start)
    return statistics.median(rounds[1:])


def task(name: str) -> Result:
    """The name is "cards", a function and its arguments, "on", and the devices."""
    _, function, *arguments, _, names = name.split()
    devices = find_machine(DeviceOptions().take({"device": names})).devices
    return {"links": links, "traffic": traffic, "tiny": tiny, "27B": speed}[function](devices, *arguments)


if __name__ == "__main__":
    serve(task)
