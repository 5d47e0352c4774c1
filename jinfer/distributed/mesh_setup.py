"""Opens the plan's meshes on every host alike, with the kernels that their own hosts have chosen."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.selection import Part
from jinfer.devices.devices import Device, DeviceGroup
from jinfer.devices.link import obstacle_to_sums
from jinfer.distributed.mesh import MultiHostMesh
from jinfer.distributed.replicator import CallReplicator
from jinfer.errors import JinferError
from jinfer.executor.weights import Opened, open_mesh
from jinfer.ops.backend import Backend
from jinfer.ops.collectives import AXIS
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from pallas_kernels.target import Target

SUM_SECONDS = 120


def open_shared(
    mirror: CallReplicator,
    devices: Mapping[Device, Any],
    group: DeviceGroup,
    parts: Sequence[Part],
    plan: Plan,
    options: ModelOptions,
) -> Opened:
    """`devices` has JAX's device for each."""
    link, own = mirror.link, tuple(device for device in group if device.process == mirror.link.index)
    if len(group) > 1 and (reason := obstacle_to_sums(own)):
        raise JinferError(f"a tensor split cannot run on {' and '.join(map(str, own))}: {reason}")
    choices = link.gather(_describe(open_mesh(own, parts, plan, options)) if own else None)
    first, *others = (host for host, choice in enumerate(choices) if choice)
    for host in (host for host in others if choices[host]["backend"] != choices[first]["backend"]):
        names = " and ".join(f"{choices[each]['backend']['kernels']} on host {each}" for each in (first, host))
        raise JinferError(
            f"a tensor split needs the same kernels on every host, but the {names} differ; "
            "set JINFER_KERNELS, or use -sm layer"
        )
    # The count of threads is a part of the program, which must be the same on all.
    choice, counts = choices[first], zip(*(choices[host]["threads"] for host in (first, *others)), strict=True)
    backends = (_backend(choice["backend"], min(threads)) for threads in counts)
    mesh = MultiHostMesh(mirror, [devices[device] for device in group], next(backends), next(backends), choice["skips"])
    if others:
        _prove_sums(mesh, mirror, bool(own))
    return Opened(mesh, choice["fallbacks"])


def _describe(opened: Opened) -> dict[str, Any]:
    mesh, backend = opened.mesh, opened.mesh.backend
    target = backend.target and dataclasses.asdict(backend.target)
    proven = None if backend.proven is None else sorted(map(str, backend.proven))
    return {
        "backend": {"kernels": backend.kernels, "target": target, "proven": proven},
        "threads": [backend.threads, mesh.prefill_backend.threads],
        "skips": mesh.skips_padding,
        "fallbacks": opened.fallbacks,
    }


def _backend(fields: Mapping[str, Any], threads: int) -> Backend:
    proven = None if fields["proven"] is None else frozenset(map(Kernel.named, fields["proven"]))
    return Backend(fields["kernels"], threads, fields["target"] and Target(**fields["target"]), proven)


def _prove_sums(mesh: MultiHostMesh, mirror: CallReplicator, takes_part: bool) -> None:
    """Collectives make connections of their own, which a firewall may stop."""
    values, cure = np.arange(4096, dtype=np.float32), "open all ports between them, or use -sm layer"
    timer = threading.Timer(SUM_SECONDS, mirror.link.fail, [f"a sum over the hosts takes over {SUM_SECONDS} s; {cure}"])
    timer.daemon = True
    timer.start()
    try:
        sums = mesh.compile(lambda x: jax.lax.psum(x, AXIS), values).run(values)
        if takes_part and (np.asarray(sums) != len(mesh.devices) * values).any():
            raise JinferError("a sum over the hosts is wrong; set NCCL_P2P_DISABLE=1, or use -sm layer")
    except jax.errors.JaxRuntimeError as error:
        raise JinferError(f"a sum over the hosts fails ({' '.join(str(error).split())}); {cure}") from None
    finally:
        timer.cancel()
