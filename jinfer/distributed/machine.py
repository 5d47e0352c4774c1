"""Presents the devices of all hosts as one machine. A follower's devices carry its index, as in 1:CUDA0."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import jax

from jinfer.backends.registry import backend_from_json
from jinfer.devices.devices import Device, Machine, find_machine, jax_device
from jinfer.devices.gpus import GPU, find_gpus
from jinfer.devices.names import HOST, is_host
from jinfer.devices.runtime import listed_device, why_cannot_start
from jinfer.distributed.consistency import require_same
from jinfer.distributed.transport import Transport
from jinfer.errors import RequestError
from jinfer.options.devices import DeviceOptions, overrides

_FOLLOWER_DEVICE = re.compile(r"([1-9][0-9]{0,3}):([A-Za-z]{3,}[0-9]+)")  # No PCI address matches this.


def check_device_names(options: DeviceOptions, host_count: int) -> None:
    """Refuses device options that name a missing host, or that leave a host with nothing to do."""
    if options.split_mode == "none" or options.n_gpu_layers == 0:
        raise RequestError("-sm none and -ngl 0 leave nothing for the other hosts to do")
    names = _all_names(options)
    for name in names:
        host, _ = _split_name(name)
        if host >= host_count:
            raise RequestError(f"there is no device {name}, since the last host is {host_count - 1}")
    for host in range(1, host_count):
        if options.device and not _names_on(host, names):
            raise RequestError(f"--device names no device of host {host}, as {host}:CUDA0 or {host}:CPU0 would")


def gather_machine(transport: Transport, options: DeviceOptions) -> tuple[Machine, dict[Device, Any]]:
    """Returns the machine that all hosts make together, and JAX's device for each of its devices."""
    local = _find_local_machine(transport, options)

    def gather(devices: Iterable[Device]) -> dict[Device, Any]:
        by_host = transport.all_gather([_serialize(device) for device in devices])
        return dict(_deserialize(*entry) for entries in by_host for entry in entries)

    chosen = gather(local.devices)
    spare = gather(local.spare)
    hosts = gather([local.host])
    machine = Machine(tuple(chosen), next(iter(hosts)), tuple(spare))
    in_given_order = tuple(machine.named(name) for name in options.device if not is_host(name))
    return dataclasses.replace(machine, devices=in_given_order or machine.devices), chosen | spare | hosts


def _find_local_machine(transport: Transport, options: DeviceOptions) -> Machine:
    """Finds this host's devices. Unless some are named, those are its accelerators, or else its CPU as CPU0."""
    model_names = _names_on(transport.index, options.device)
    all_names = _names_on(transport.index, _all_names(options))
    gpus = [] if options.device and all(map(_is_cpu, all_names)) else find_gpus()
    families = sorted({gpu.family for gpu in gpus if not why_cannot_start(gpu)})
    # JAX would otherwise wait for accelerators that the other hosts do not have.
    require_same(transport, {"the kind of accelerator": " and ".join(families) or "none"})

    if options.device and not model_names:
        model_names = (HOST,)
    local_options = DeviceOptions(device=model_names, split_mode=options.split_mode, spec_draft_device=all_names)
    machine = find_machine(local_options)
    if machine.devices or options.device:
        return machine
    return find_machine(dataclasses.replace(local_options, device=("CPU0",)))


def _is_cpu(name: str) -> bool:
    gpu = GPU.named(name)
    return is_host(name) or (gpu is not None and gpu.family == "CPU")


def _serialize(device: Device) -> tuple[dict[str, Any], str, int]:
    listed = listed_device(device.name, device.process)
    return dataclasses.asdict(device) | {"backend": device.backend.to_json()}, listed.platform, listed.id


def _deserialize(fields: dict[str, Any], platform: str, jax_id: int) -> tuple[Device, Any]:
    """Returns a device under the name that it has on every host, and JAX's device for it."""
    device = dataclasses.replace(Device(**fields), backend=backend_from_json(fields["backend"]))
    if device.process:
        # A PCI address always means a GPU of host 0, so a follower's address is only shown.
        name = f"{device.process}:{device.name}"
        device = dataclasses.replace(device, name=name, description=device.details, address="")
    if device.process == jax.process_index() and not device.is_host:
        return device, jax_device(device)
    return device, next(listed for listed in jax.devices(platform) if listed.id == jax_id)


def _all_names(options: DeviceOptions) -> list[str]:
    rules = overrides(options.override_tensor + options.spec_draft_override_tensor)
    return [*options.device, *options.spec_draft_device, *(name for _, name in rules)]


def _names_on(host: int, names: Iterable[str]) -> tuple[str, ...]:
    """Returns the names that belong to a host, without its index."""
    return tuple(local_name for owner, local_name in map(_split_name, names) if owner == host)


def _split_name(name: str) -> tuple[int, str]:
    match = _FOLLOWER_DEVICE.fullmatch(name)
    return (int(match[1]), match[2]) if match else (0, name)
