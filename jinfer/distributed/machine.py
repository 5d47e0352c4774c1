"""The devices of all hosts as one machine. A follower's are named after it, as in 1:CUDA0."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

from jinfer.devices.devices import Device, Machine, find_machine
from jinfer.devices.gpus import GPU, find_gpus
from jinfer.devices.names import HOST, is_host
from jinfer.devices.runtime import listed_device, obstacle
from jinfer.distributed.consistency import agree
from jinfer.distributed.transport import Transport
from jinfer.errors import RequestError
from jinfer.options.devices import DeviceOptions, overrides
from pallas_kernels.target import Target

_FOREIGN = re.compile(r"([1-9][0-9]{0,3}):([A-Za-z]{3,}[0-9]+)")  # which no PCI address matches


def check_names(options: DeviceOptions, count: int) -> None:
    if options.split_mode == "none" or options.n_gpu_layers == 0:
        raise RequestError("-sm none and -ngl 0 leave nothing for the other hosts to do")
    names = _names(options)
    for name in (name for name in names if _split(name)[0] >= count):
        raise RequestError(f"there is no device {name}, since the last host is {count - 1}")
    for host in (host for host in range(1, count) if options.device and not _own(names, host)):
        raise RequestError(f"--device names no device of host {host}, as {host}:CUDA0 or {host}:CPU0 would")


def join_machines(link: Transport, options: DeviceOptions) -> tuple[Machine, dict[Device, tuple[str, int]]]:
    """With the platform and the id by which JAX knows each device."""
    own = _find_own(link, options)
    found = link.gather([[_describe(device) for device in part] for part in (own.devices, own.spare, [own.host])])
    chosen, spare, hosts = (dict(_device(*each) for parts in found for each in parts[kind]) for kind in range(3))
    joined = Machine(tuple(chosen), next(iter(hosts)), tuple(spare))
    ordered = tuple(joined.named(name) for name in options.device if not is_host(name)) or joined.devices
    return dataclasses.replace(joined, devices=ordered), chosen | spare | hosts


def _find_own(link: Transport, options: DeviceOptions) -> Machine:
    """Unless devices are named, it has the accelerators, or failing those the processors as CPU0."""
    names, every = _own(options.device, link.index), _own(_names(options), link.index)
    are_processors = all(is_host(name) or getattr(GPU.named(name), "family", "") == "CPU" for name in every)
    gpus = [] if options.device and are_processors else find_gpus()
    families = sorted({gpu.family for gpu in gpus if not obstacle(gpu)})
    agree(link, {"the kind of accelerator": " and ".join(families) or "none"})  # or JAX would wait for the others'
    own = DeviceOptions(
        device=names or (HOST,) * bool(options.device), split_mode=options.split_mode, spec_draft_device=every
    )
    machine = find_machine(own)
    return machine if machine.devices or options.device else find_machine(dataclasses.replace(own, device=("CPU0",)))


def _describe(device: Device) -> Any:
    listed = listed_device(device.name, device.process)
    return dataclasses.asdict(device), listed.platform, listed.id


def _device(fields: dict[str, Any], platform: str, number: int) -> tuple[Device, tuple[str, int]]:
    device = dataclasses.replace(Device(**fields), target=fields["target"] and Target(**fields["target"]))
    if device.process:  # an address stands for a GPU of the first host, so this one is only shown
        facts = ", ".join(filter(None, [device.description, device.address and f"PCI {device.address}"]))
        device = dataclasses.replace(device, name=f"{device.process}:{device.name}", description=facts, address="")
    return device, (platform, number)


def _names(options: DeviceOptions) -> list[str]:
    rules = overrides(options.override_tensor + options.spec_draft_override_tensor)
    return [*options.device, *options.spec_draft_device, *(name for _, name in rules)]


def _own(names: Iterable[str], host: int) -> tuple[str, ...]:
    return tuple(name for owner, name in map(_split, names) if owner == host)


def _split(name: str) -> tuple[int, str]:
    return (int(match[1]), match[2]) if (match := _FOREIGN.fullmatch(name)) else (0, name)
