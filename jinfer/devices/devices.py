"""Finds the devices that the options select, and measures their free memory."""

import resource
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import psutil

from jinfer.backends.base import ReferenceBackend
from jinfer.backends.registry import available_backends
from jinfer.devices import runtime
from jinfer.devices.cuda import free_bytes
from jinfer.devices.gpus import GPU
from jinfer.devices.names import HOST, is_host, look_up
from jinfer.devices.selection import choose_gpus
from jinfer.errors import JinferError
from jinfer.ops.backend import Backend
from jinfer.options.devices import DEFAULT_DEVICES, DeviceOptions

# For cgroups v2 and v1, by controller: the folder of its hierarchy, the limit's file, and the count of private memory.
_CGROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


@dataclass(frozen=True)
class Device:
    """A GPU, the host, or a virtual CPU device, with its free memory at the time that it was found."""

    name: str  # Such as CUDA0, CPU1 or CPU.
    is_host: bool  # Whether it uses host memory and the CPU kernels, as virtual devices do too.
    free_bytes: int
    backend: Backend = field(default_factory=ReferenceBackend)  # It tells the plan what the kernels need in memory.
    description: str = ""
    address: str = ""  # Its PCI address.
    process: int = 0  # The index of its host.

    @property
    def details(self) -> str:
        """Its description and its PCI address, as far as it has them."""
        address = f"PCI {self.address}" if self.address else ""
        return ", ".join(filter(None, [self.description, address]))

    def __str__(self) -> str:
        return f"{self.name} ({self.details})" if self.details else self.name


DeviceGroup = tuple[Device, ...]  # Devices that run a sublayer together. Several are tensor parallel.


@dataclass(frozen=True)
class Machine:
    """The devices that a plan may use."""

    devices: tuple[Device, ...]  # Those that the model may use, in order. It is empty if all runs on the host.
    host: Device
    spare: tuple[Device, ...] = ()  # Those that only -devd or -ot name.

    def named(self, name: str) -> Device:
        """Looks up a device by its name, in any case, or by its PCI address."""
        return self.host if is_host(name) else look_up(name, [*self.devices, *self.spare])


def find_machine(options: DeviceOptions = DEFAULT_DEVICES) -> Machine:
    """Starts JAX on the chosen devices and no others, unless it has started already.

    A device with a share of 0 keeps its place in the order, but is not started for that, and has no free memory.
    """
    chosen, others = choose_gpus(options)
    shares = options.shares(len(chosen)) or [1] * len(chosen)
    needed = [gpu for gpu, share in zip(chosen, shares, strict=True) if share] + others
    for gpu in needed:
        reason = runtime.why_unusable(gpu)
        if reason:
            raise JinferError(f"{gpu.name} cannot be used: {reason}")
    runtime.start(needed)

    host_bytes = min([free_host_bytes(), *_free_bytes_under_ulimit()])
    devices = {gpu: _measure(gpu, host_bytes, in_use=gpu in needed) for gpu in dict.fromkeys([*chosen, *others])}
    return Machine(
        devices=tuple(devices[gpu] for gpu in chosen),
        host=Device(HOST, True, host_bytes, process=jax.process_index()),
        spare=tuple(devices[gpu] for gpu in devices if gpu not in chosen),
    )


def jax_device(device: Device) -> Any:
    """Returns JAX's device, on which this one's arrays lie and its programs run."""
    return runtime.device_named(device.name.removeprefix(f"{device.process}:"), device.process)


def _measure(gpu: GPU, host_bytes: int, in_use: bool) -> Device:
    is_virtual = gpu.family == "CPU"
    free = 0
    backend: Backend = ReferenceBackend()
    if in_use:
        device = runtime.device_named(gpu.name, jax.process_index())
        if is_virtual:
            free = host_bytes
        else:
            free = free_bytes(device)
            backend = available_backends(device)[0]
    return Device(gpu.name, is_virtual, free, backend, gpu.model, gpu.address, jax.process_index())


def free_host_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *free_bytes_in_cgroups()])


def _free_bytes_under_ulimit() -> Iterator[int]:
    """Yields what `ulimit -v` leaves, less some for the compiler, which aborts the process if it cannot allocate."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        yield max(0, limit - psutil.Process().memory_info().vms - (128 << 20))


def free_bytes_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Yields what each memory limit over this process leaves free, as in a container. Cached files count as free."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        hierarchy, limit_name, used_name = _CGROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / hierarchy / group.relative_to("/")
            limit_file = folder / limit_name
            limit = limit_file.read_text().strip() if limit_file.exists() else "max"
            if limit != "max":
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield max(0, int(limit) - int(counts.get(used_name, 0)))
