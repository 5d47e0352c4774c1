"""The devices that the options choose, and their free memory."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import psutil

from jinfer.errors import JinferError, RequestError
from jinfer.ops.backend import target_of
from jinfer.options.devices import NO_CHOICE, DeviceOptions, overrides
from jinfer.placement import runtime
from jinfer.placement.cards import Card, find_cards
from jinfer.placement.cuda import free_bytes
from jinfer.placement.names import HOST, is_host, look_up
from pallas_kernels.target import Target

log = logging.getLogger(__name__)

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
    names, others = _names_for_model(options), _names_for_parts(options)
    cards = _candidates([*(names or ()), *others], wants_all=names is None)
    chosen = _choose(options, names, cards)
    spare = [look_up(name, cards) for name in others]
    shares = options.shares(len(chosen)) or [1] * len(chosen)
    needed = [card for card, share in zip(chosen, shares, strict=True) if share] + spare
    runtime.start(needed)

    room = free_host_bytes()
    devices = {card: _measured(card, room, card in needed) for card in (*chosen, *spare)}
    host = Device(HOST, True, room, room, process=jax.process_index())
    return Machine(
        tuple(devices[card] for card in chosen), host, tuple(devices[card] for card in devices if card not in chosen)
    )


def jax_device(device: Device) -> Any:
    return runtime.device_named(device.name, device.process)


def _names_for_model(options: DeviceOptions) -> Sequence[str] | None:
    """None stands for all accelerators."""
    if options.n_gpu_layers == 0 or (options.device and all(map(is_host, options.device))):
        return ()
    if any(map(is_host, options.device)):
        raise RequestError("--device: CPU and none stand alone; -ngl, --cpu-moe and -ot keep a part on the CPU")
    if options.split_mode != "none":
        return options.device or None
    if options.main_gpu == -1 or is_host(str(options.main_gpu)):
        return ()
    return options.device or ([options.main_gpu] if isinstance(options.main_gpu, str) else None)


def _names_for_parts(options: DeviceOptions) -> list[str]:
    rules = overrides(options.override_tensor + options.spec_draft_override_tensor)
    return [name for name in (*options.spec_draft_device, *(name for _, name in rules)) if not is_host(name)]


def _candidates(names: Sequence[str], wants_all: bool) -> list[Card]:
    """What the `names` are looked up among. No driver is asked anything if only processors are named."""
    spelled = [card for card in map(Card.named, names) if card]
    virtual = list(dict.fromkeys(card for card in spelled if card.family == "CPU"))
    if not wants_all and all(Card.named(name) in virtual for name in names):
        return virtual
    cards = find_cards()
    usable = [card for card in cards if not runtime.obstacle(card)]
    if not usable or runtime.has_started():  # only JAX knows of other accelerators, such as TPUs
        runtime.start(virtual if wants_all or cards else spelled, with_accelerators=True)
        usable = runtime.accelerators(cards)
    named = [look_up(name, [*dict.fromkeys([*cards, *usable]), *virtual]) for name in names]
    for card in (card for card in cards if card not in usable):
        reason = runtime.obstacle(card) or "JAX has started without it, and starts only once in a process"
        if card in named:
            raise JinferError(f"{card.name} cannot be used: {reason}")
        if wants_all:
            log.warning("%s is not used: %s", card.name, reason)
    return usable + virtual


def _choose(options: DeviceOptions, names: Sequence[str] | None, cards: Sequence[Card]) -> list[Card]:
    accelerators = [card for card in cards if card.family != "CPU"]
    chosen = accelerators if names is None else [look_up(name, cards) for name in names]
    if twice := [card.name for card in chosen if chosen.count(card) > 1]:
        raise RequestError(f"--device names {twice[0]} twice")
    if options.split_mode == "tensor" and len(families := sorted({card.family for card in chosen})) > 1:
        raise RequestError(f"a tensor split cannot join {' and '.join(families)} devices; use -sm layer")
    if options.split_mode != "none" or not chosen:
        return chosen
    if isinstance(options.main_gpu, str):
        return [look_up(options.main_gpu, chosen)]
    if options.main_gpu >= len(chosen):
        names = [card.name for card in chosen]
        raise RequestError(f"--main-gpu is {options.main_gpu}, but it counts from 0 among {', '.join(names)}")
    return [chosen[options.main_gpu]]


def _measured(card: Card, room: int, in_use: bool) -> Device:
    free, target = 0, None
    if in_use:
        device = runtime.device_named(card.name, jax.process_index())
        free, target = (room, None) if card.family == "CPU" else (free_bytes(device), target_of(device))
    return Device(card.name, card.family == "CPU", free, room, target, card.model, card.address, jax.process_index())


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
