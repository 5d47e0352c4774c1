"""A machine with NVIDIA GPUs that are not there. No driver is asked anything, and JAX starts on no device."""

from collections.abc import Sequence

from jinfer.devices.devices import Device, Machine, free_host_bytes
from jinfer.devices.gpus import GPU
from jinfer.devices.names import HOST
from jinfer.devices.selection import choose_gpus
from jinfer.options.devices import NO_CHOICE, DeviceOptions
from pallas_kernels.target import Target

CONTEXT_BYTES = 768 << 20  # allowed for what the driver and CUDA's context keep of a GPU


def assumed_machine(sizes: Sequence[int], options: DeviceOptions = NO_CHOICE, host_bytes: int | None = None) -> Machine:
    """The host is this one."""
    room = free_host_bytes() if host_bytes is None else host_bytes
    devices = {
        (gpu := GPU("CUDA", number)): Device(gpu.name, False, max(0, size - CONTEXT_BYTES), room, Target(), "assumed")
        for number, size in enumerate(sizes)
    }
    chosen = tuple(devices.pop(gpu) for gpu in choose_gpus(options, list(devices))[0])
    return Machine(chosen, Device(HOST, True, room, room), tuple(devices.values()))
