"""Opens each of the plan's meshes on every host, with the kernels that the hosts of its devices have chosen."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.backends.registry import backend_from_json
from jinfer.devices.devices import Device, DeviceGroup
from jinfer.devices.link import why_no_all_reduce
from jinfer.distributed.mesh import MultiHostMesh
from jinfer.distributed.replicator import CallReplicator
from jinfer.distributed.transport import Transport
from jinfer.errors import JinferError
from jinfer.executor.weights import Opened, open_mesh
from jinfer.ops.collectives import AXIS
from jinfer.ops.op_spec import OpSpec
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan

ALL_REDUCE_SECONDS = 120


def open_multi_host_mesh(
    replicator: CallReplicator,
    devices: Mapping[Device, Any],
    group: DeviceGroup,
    ops: Sequence[OpSpec],
    plan: Plan,
    options: ModelOptions,
) -> Opened:
    """Opens the mesh of a device group. Every host must call this. `devices` maps each device to JAX's."""
    local = tuple(device for device in group if device.process == replicator.transport.index)
    if len(group) > 1 and (reason := why_no_all_reduce(local)):
        raise JinferError(f"tensor parallelism cannot run on {' and '.join(map(str, local))}: {reason}")
    local_choice = _describe(open_mesh(local, ops, plan, options)) if local else None
    choices = {host: choice for host, choice in enumerate(replicator.transport.all_gather(local_choice)) if choice}
    _require_same_kernels(choices)

    choice = choices[min(choices)]
    # The thread count is a part of the program, which must be the same on all hosts.
    thread_counts = zip(*(each["threads"] for each in choices.values()), strict=True)
    backend, prefill_backend = (backend_from_json(choice["backend"], min(counts)) for counts in thread_counts)
    jax_devices = [devices[device] for device in group]
    mesh = MultiHostMesh(replicator, jax_devices, backend, prefill_backend, choice["skips_padding"])
    if len(choices) > 1:
        _check_all_reduce(mesh, replicator.transport, takes_part=bool(local))
    return Opened(mesh, choice["fallbacks"])


def _require_same_kernels(choices: Mapping[int, Any]) -> None:
    first = min(choices)
    for host, choice in choices.items():
        if choice["backend"] != choices[first]["backend"]:
            names = " and ".join(f"{choices[each]['backend']['name']} on host {each}" for each in (first, host))
            raise JinferError(
                f"tensor parallelism needs the same kernels on every host, but the {names} differ; "
                "set JINFER_KERNELS, or use -sm layer"
            )


def _describe(opened: Opened) -> dict[str, Any]:
    """Returns what this host has chosen for a mesh, as JSON."""
    mesh = opened.mesh
    return {
        "backend": mesh.backend.to_json(),
        "threads": [mesh.backend.threads, mesh.prefill_backend.threads],
        "skips_padding": mesh.skips_padding,
        "fallbacks": opened.fallbacks,
    }


def _check_all_reduce(mesh: MultiHostMesh, transport: Transport, takes_part: bool) -> None:
    """Runs one all-reduce across the hosts. Collectives make connections of their own, which a firewall may block."""
    values = np.arange(4096, dtype=np.float32)
    advice = "open all ports between them, or use -sm layer"
    too_slow = f"an all-reduce over the hosts takes over {ALL_REDUCE_SECONDS} s; {advice}"
    watchdog = threading.Timer(ALL_REDUCE_SECONDS, transport.fail, [too_slow])
    watchdog.daemon = True
    watchdog.start()
    try:
        sums = mesh.compile(lambda x: jax.lax.psum(x, AXIS), values).run(values)
        if takes_part and (np.asarray(sums) != len(mesh.devices) * values).any():
            raise JinferError("an all-reduce over the hosts is wrong; set NCCL_P2P_DISABLE=1, or use -sm layer")
    except jax.errors.JaxRuntimeError as error:
        raise JinferError(f"an all-reduce over the hosts fails ({' '.join(str(error).split())}); {advice}") from None
    finally:
        watchdog.cancel()
