"""The devices that the options choose, and their free memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import psutil

from jinfer.devices import runtime
from jinfer.devices.cuda import free_bytes
from jinfer.devices.gpus import GPU
from jinfer.devices.names import HOST, is_host, look_up
from jinfer.devices.selection import choose_gpus
from jinfer.errors import JinferError
from jinfer.ops.backend import target_of
from jinfer.options.devices import NO_CHOICE, DeviceOptions
from pallas_kernels.target import Target

# For each version of control groups: where memory's tree is, the file with a limit, and the count of private memory.
_CONTROL_GROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


@dataclass(frozen=True)
class Device:
    name: str  # such as CUDA0, CPU1 or CPU
    is_host: bool  # it has the host's memory and kernels, as virtual devices do too
    free_bytes: int
    free_host_bytes: int
    target: Target | None = None  # of the Pallas kernels, if they run on it
    description: str = ""
    address: str = ""  # on the PCI bus
    process: int = 0

    def __str__(self) -> str:
        facts = ", ".join(filter(None, [self.description, self.address and f"PCI {self.address}"]))
        return f"{self.name} ({facts})" if facts else self.name


DeviceGroup = tuple[Device, ...]  # devices that run a sublayer together; several are tensor parallel


@dataclass(frozen=True)
class Machine:
    devices: tuple[Device, ...]  # those that the model may use, in order; none if it all runs on the host
    host: Device
    spare: tuple[Device, ...] = ()  # those that only -devd or -ot name

    def named(self, name: str) -> Device:
        """By name, in any case, or by PCI address."""
        return self.host if is_host(name) else look_up(name, [*self.devices, *self.spare])


def find_machine(options: DeviceOptions = NO_CHOICE) -> Machine:
    """Starts JAX on the chosen devices and no others, unless it has started already.

    A device with a share of 0 keeps its place in the order, but is not started for that, and has no free memory.
    """
    chosen, others = choose_gpus(options)
    shares = options.shares(len(chosen)) or [1] * len(chosen)
    needed = [gpu for gpu, share in zip(chosen, shares, strict=True) if share] + others
    for gpu in needed:
        if reason := runtime.absence(gpu):
            raise JinferError(f"{gpu.name} cannot be used: {reason}")
    runtime.start(needed)

    room = free_host_bytes()
    devices = {gpu: _measured(gpu, room, gpu in needed) for gpu in dict.fromkeys([*chosen, *others])}
    host = Device(HOST, True, room, room, process=jax.process_index())
    return Machine(
        tuple(devices[gpu] for gpu in chosen), host, tuple(devices[gpu] for gpu in devices if gpu not in chosen)
    )


def jax_device(device: Device) -> Any:
    """Gives the device of JAX's on which its arrays lie and its programs run."""
    return runtime.device_named(device.name.removeprefix(f"{device.process}:"), device.process)


def _measured(gpu: GPU, room: int, in_use: bool) -> Device:
    free, target = 0, None
    if in_use:
        device = runtime.device_named(gpu.name, jax.process_index())
        free, target = (room, None) if gpu.family == "CPU" else (free_bytes(device), target_of(device))
    return Device(gpu.name, gpu.family == "CPU", free, room, target, gpu.model, gpu.address, jax.process_index())


def free_host_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *room_in_control_groups()])


def room_in_control_groups(root: Path = Path("/")) -> Iterator[int]:
    """What each limit over this process leaves, as in a container or a systemd unit. Cached files count as free."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CONTROL_GROUPS:
            continue
        tree, limit_name, used_name = _CONTROL_GROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / tree / group.relative_to("/")
            if (folder / limit_name).exists() and (limit := (folder / limit_name).read_text().strip()) != "max":
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(0, int(limit) - int(counts.get(used_name, 0)))
