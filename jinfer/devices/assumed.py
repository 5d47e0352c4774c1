"""Describes a machine with imagined NVIDIA GPUs, for --assume-devices. No driver is called, and JAX does not start."""

from collections.abc import Sequence

from jinfer.backends.registry import assumed_backend
from jinfer.devices.devices import Device, Machine, free_host_bytes
from jinfer.devices.gpus import GPU
from jinfer.devices.names import HOST
from jinfer.devices.selection import choose_gpus
from jinfer.options.devices import DEFAULT_DEVICES, DeviceOptions

CONTEXT_BYTES = 768 << 20  # The allowance for what the driver and the CUDA context keep of a GPU's memory.


def assumed_machine(
    sizes: Sequence[int], options: DeviceOptions = DEFAULT_DEVICES, host_bytes: int | None = None
) -> Machine:
    """Returns a machine with GPUs of these sizes in bytes. By default its host has this one's free memory."""
    if host_bytes is None:
        host_bytes = free_host_bytes()
    devices = {}
    for number, size in enumerate(sizes):
        gpu = GPU("CUDA", number)
        free = max(0, size - CONTEXT_BYTES)
        devices[gpu] = Device(gpu.name, False, free, backend=assumed_backend(), description="assumed")
    model_gpus, _ = choose_gpus(options, present=list(devices))
    chosen = tuple(devices[gpu] for gpu in model_gpus)
    spare = tuple(device for gpu, device in devices.items() if gpu not in model_gpus)
    return Machine(chosen, Device(HOST, True, host_bytes), spare)
