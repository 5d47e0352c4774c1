"""The subprocess that does all work with drivers and devices. Each of its arguments is a `Task` as JSON."""

import json
from collections.abc import Callable
from pathlib import Path

import jax
import psutil

from jinfer.backends.isolation import Result, serve
from jinfer.backends.registry import choose_backend
from jinfer.devices import all_reduce_check, link, runtime
from jinfer.devices.devices import Device, find_machine, jax_device
from jinfer.devices.gpus import find_gpus
from jinfer.devices.selection import choose_gpus
from jinfer.doctor import arithmetic, bandwidth, memory
from jinfer.doctor.tasks import Task
from jinfer.doctor.verdicts import WrongDataError
from jinfer.errors import JinferError, RequestError
from jinfer.options.devices import DeviceOptions

_KEPT_FREE = 192 << 20  # On a GPU, for the test's programs and a screen.
_MAX_HOST_BYTES = 4 << 30  # Unless the user asks for more.
_TRANSFER_BYTES = 256 << 20  # This is more than most caches hold.
_PCI = Path("/sys/bus/pci/devices")


def run_task(argument: str) -> Result:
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
        if memory.is_out_of_memory(error):
            return {"skipped": "too little memory is free; stop what else uses the device"}
        if isinstance(error, JinferError) and task.test in ("survey", "start"):
            return {"skipped": str(error), "refused": isinstance(error, RequestError)}
        raise


def _survey(task: Task) -> Result:
    """Lists the GPUs to test. By default that includes those that cannot be used, whose verdicts will say why."""
    gpus, _ = choose_gpus(DeviceOptions(device=tuple(task.devices)))
    if task.devices:
        runtime.start([gpu for gpu in gpus if gpu.family == "CPU"])  # This refuses too many virtual devices.
    else:
        gpus = list(dict.fromkeys([*find_gpus(), *gpus]))
    labels = {gpu.name: str(Device(gpu.name, False, 0, description=gpu.model, address=gpu.address)) for gpu in gpus}
    return {"labels": labels}


def _start(task: Task, device: Device) -> Result:
    local = jax_device(device)
    capability = getattr(local, "compute_capability", "")
    facts = [
        " ".join(local.client.platform_version.split()),
        f"compute capability {capability}" if capability else "",
        f"{choose_backend(device=local).name} kernels",
        f"{device.free_bytes >> 20:,} MiB free",
    ]
    return {"summary": ", ".join(filter(None, facts)), "architecture": f"{local.platform} {capability}"}


def _memory(task: Task, device: Device) -> Result:
    blocks = memory.allocate(jax_device(device), _test_bytes(task, device))
    rounds = memory.check(blocks, task.seconds / 2)
    size = sum(block.nbytes for block in blocks)
    if device.is_host:
        total = psutil.virtual_memory().total
    else:
        total = next((gpu.total_bytes for gpu in find_gpus() if gpu.name == device.name), device.free_bytes)
    noun = "rounds" if rounds > 1 else "round"
    return {
        "summary": f"{size >> 20:,} of {total >> 20:,} MiB, in {rounds:,} {noun} of patterns",
        "caution": f"only {size / total:.0%} of its memory was tested" if size < 0.85 * total else None,
    }


def _test_bytes(task: Task, device: Device) -> int:
    """Returns how many bytes a test may fill, in whole MiB."""
    if device.is_host:
        limit = device.free_bytes * 9 // 10
        default = min(device.free_bytes // 2, _MAX_HOST_BYTES)
    else:
        limit = device.free_bytes - _KEPT_FREE
        default = limit
    if limit < 1 << 20:
        raise MemoryError
    mebibytes = min(limit, task.memory or default) >> 20
    return max(1, mebibytes) << 20


def _arithmetic(task: Task, device: Device) -> Result:
    return {"summary": arithmetic.check_products(jax_device(device), _matrix_size(device), task.seconds / 3)}


def _kernels(task: Task, device: Device) -> Result:
    local = jax_device(device)
    return {
        "summary": arithmetic.check_kernels(local, choose_backend(device=local), _matrix_size(device), task.seconds / 6)
    }


def _matrix_size(device: Device) -> int:
    """Returns the size of square matrices whose product keeps the device busy for some milliseconds."""
    return 512 if device.is_host else 4096


def _bandwidth(task: Task, device: Device) -> Result:
    return {"summary": bandwidth.check_memory(jax_device(device), min(_TRANSFER_BYTES, _test_bytes(task, device) // 4))}


def _transfers(task: Task, device: Device) -> Result:
    speeds = bandwidth.check_transfers(jax_device(device), min(_TRANSFER_BYTES, _test_bytes(task, device) // 4))
    try:
        lanes = int((_PCI / device.address / "current_link_width").read_text())
        max_lanes = int((_PCI / device.address / "max_link_width").read_text())
    except (OSError, ValueError):
        return {"summary": speeds}
    return {"summary": f"{speeds}, over {lanes} of its {max_lanes} PCIe lanes"}


def _copies(task: Task, source: Device, target: Device) -> Result:
    failure = link.try_copies(source, target)
    if failure:
        raise WrongDataError(f"{failure}; the usual cause is the board's IOMMU or ACS")
    return {"summary": _sizes()}


def _sums(task: Task, *devices: Device) -> Result:
    reason = link.why_no_all_reduce(devices)
    if reason:
        return {"skipped": reason}
    for size in link.SIZES:
        result = all_reduce_check.check_sums(list(map(jax_device, devices)), size)
        if "error" in result:
            raise WrongDataError(result["error"])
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
    serve(run_task)
