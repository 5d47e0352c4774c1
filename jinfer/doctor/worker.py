"""The program that does all work with drivers and devices. Each of its arguments is a `Task`."""

import json
from collections.abc import Callable
from pathlib import Path

import jax
import psutil

from jinfer.backends.isolation import Result, serve
from jinfer.devices import all_reduce_check, link, runtime
from jinfer.devices.devices import Device, find_machine, jax_device
from jinfer.devices.gpus import find_gpus
from jinfer.devices.selection import choose_gpus
from jinfer.doctor import arithmetic, bandwidth, memory
from jinfer.doctor.tasks import Task
from jinfer.doctor.verdicts import WrongDataError
from jinfer.errors import JinferError, RequestError
from jinfer.ops.backend import choose_backend
from jinfer.options.devices import DeviceOptions

_KEPT_FREE = 192 << 20  # on a GPU, for the test's programs and a screen
_MOST_OF_HOST = 4 << 30  # unless more is asked for
_MOVED = 256 << 20  # more than most caches hold
_PCI = Path("/sys/bus/pci/devices")


def perform(argument: str) -> Result:
    task = Task(*json.loads(argument))
    try:
        if task.test == "survey":
            return _survey(task)
        machine = find_machine(DeviceOptions(device=tuple(task.started)))
        devices = [machine.named(name) for name in task.devices]
        with jax.default_device(jax_device(devices[0])):
            return _TESTS[task.test](task, *devices)
    except WrongDataError as error:
        return {"error": str(error), "wrong": True}
    except Exception as error:
        if memory.is_lack_of_memory(error):
            return {"skipped": "too little memory is free; stop what else uses the device"}
        if isinstance(error, JinferError) and task.test in ("survey", "start"):
            return {"skipped": str(error), "refused": isinstance(error, RequestError)}
        raise


def _survey(task: Task) -> Result:
    """Unless some are named, the GPUs that a model would leave out count too: the verdict says why they are."""
    gpus, _ = choose_gpus(DeviceOptions(device=tuple(task.devices)))
    if task.devices:
        runtime.start([gpu for gpu in gpus if gpu.family == "CPU"])  # which refuses too many
    else:
        gpus = list(dict.fromkeys([*find_gpus(), *gpus]))
    labels = {gpu.name: str(Device(gpu.name, False, 0, 0, None, gpu.model, gpu.address)) for gpu in gpus}
    return {"labels": labels}


def _start(task: Task, device: Device) -> Result:
    ours = jax_device(device)
    capability = getattr(ours, "compute_capability", "")
    facts = [
        " ".join(ours.client.platform_version.split()),
        capability and f"compute capability {capability}",
        f"{choose_backend(device=ours).kernels} kernels",
        f"{device.free_bytes >> 20:,} MiB free",
    ]
    return {"summary": ", ".join(filter(None, facts)), "architecture": f"{ours.platform} {capability}"}


def _memory(task: Task, device: Device) -> Result:
    blocks = memory.take(jax_device(device), _room(task, device))
    rounds, size = memory.check(blocks, task.seconds / 2), sum(block.nbytes for block in blocks)
    totals = [] if device.is_host else [gpu.total_bytes for gpu in find_gpus() if gpu.name == device.name]
    total = psutil.virtual_memory().total if device.is_host else max(totals, default=device.free_bytes)
    return {
        "summary": f"{size >> 20:,} of {total >> 20:,} MiB, in {rounds:,} round{'s' * (rounds > 1)} of patterns",
        "caution": f"only {size / total:.0%} of its memory was tested" if size < 0.85 * total else None,
    }


def _room(task: Task, device: Device) -> int:
    """The bytes that a test may fill."""
    free = device.free_bytes
    most, usual = (free * 9 // 10, min(free // 2, _MOST_OF_HOST)) if device.is_host else (free - _KEPT_FREE, free)
    if most < 1 << 20:
        raise MemoryError
    return min(most, task.memory or usual) & -(1 << 20) or 1 << 20


def _arithmetic(task: Task, device: Device) -> Result:
    return {"summary": arithmetic.check_products(jax_device(device), _side(device), task.seconds / 3)}


def _kernels(task: Task, device: Device) -> Result:
    ours = jax_device(device)
    return {"summary": arithmetic.check_kernels(ours, choose_backend(device=ours), _side(device), task.seconds / 6)}


def _side(device: Device) -> int:
    """Of matrices whose product keeps the device busy for some milliseconds."""
    return 512 if device.is_host else 4096


def _bandwidth(task: Task, device: Device) -> Result:
    return {"summary": bandwidth.check_memory(jax_device(device), min(_MOVED, _room(task, device) // 4))}


def _transfers(task: Task, device: Device) -> Result:
    speeds = bandwidth.check_transfers(jax_device(device), min(_MOVED, _room(task, device) // 4))
    try:
        lanes, most = (int((_PCI / device.address / f"{name}_link_width").read_text()) for name in ("current", "max"))
    except (OSError, ValueError):
        return {"summary": speeds}
    return {"summary": f"{speeds}, over {lanes} of its {most} PCIe lanes"}


def _copies(task: Task, source: Device, target: Device) -> Result:
    if failure := link.try_copies(source, target):
        raise WrongDataError(f"{failure}; the usual cause is the board's IOMMU or ACS")
    return {"summary": _sizes()}


def _sums(task: Task, *devices: Device) -> Result:
    if reason := link.obstacle_to_sums(devices):
        return {"skipped": reason}
    for size in link.SIZES:
        if error := all_reduce_check.check_sums(list(map(jax_device, devices)), size).get("error"):
            raise WrongDataError(error)
    return {"summary": _sizes()}


def _sizes() -> str:
    return " and ".join(f"{size:,}" for size in link.SIZES) + " values"


_TESTS: dict[str, Callable[..., Result]] = {
    "start": _start,
    "memory": _memory,
    "arithmetic": _arithmetic,
    "bandwidth": _bandwidth,
    "transfers": _transfers,
    "kernels": _kernels,
    "copies": _copies,
    "sums": _sums,
}

if __name__ == "__main__":
    serve(perform)
