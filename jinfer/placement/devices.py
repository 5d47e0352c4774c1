"""The device that a model would run on, and its free memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax
import psutil

from jinfer.ops.backend import target_of
from jinfer.placement.cuda import allocate_on_demand, free_bytes
from pallas_kernels.target import Target

# For each version of control groups: where memory's tree is, the file with a limit, and the count of private memory.
_CONTROL_GROUPS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


@dataclass(frozen=True)
class Device:
    name: str
    is_host: bool
    free_bytes: int
    free_host_bytes: int
    target: Target | None = None  # of the Pallas kernels, if they run on it


def default_device() -> Device:
    allocate_on_demand()
    device, host = jax.local_devices()[0], min([psutil.virtual_memory().available, *room_in_control_groups()])
    if device.platform == "cpu":
        return Device("CPU", True, host, host)
    return Device(device.device_kind, False, free_bytes(device), host, target_of(device))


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
