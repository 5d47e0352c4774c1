"""Explains why the engine has failed, and on which devices. `traces` are those of the batches in flight, in order."""

import errno
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.devices.devices import DeviceGroup
from jinfer.errors import DeviceError
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.model_runner import StepTrace
from jinfer.executor.outputs import NotFiniteError
from jinfer.planner.plan import Plan

_DOCTOR = "`jinfer doctor` tests the hardware"

Meshes = Mapping[DeviceGroup, DeviceMesh]


def describe_error(error: Exception, plan: Plan, meshes: Meshes, traces: Sequence[StepTrace]) -> str:
    if isinstance(error, NotFiniteError):
        blamed = suspects(traces[:1], _is_finite)
        if not blamed and all(isinstance(result, jax.Array) for result in traces[0].results.values()):
            blamed = [meshes[plan.device_map.head]]
        cause = f"{error}; the device or the model's file is faulty, and {_DOCTOR}"
    else:
        blamed = suspects(traces, _has_no_error)
        cause = cause_of(error)
        if isinstance(error, jax.errors.JaxRuntimeError | DeviceError):
            cause += f"; {_DOCTOR}"
    return f"the engine failed on {_device_names(blamed, plan, meshes)}: {cause}"


def describe_hang(cause: str, plan: Plan, meshes: Meshes, traces: Sequence[StepTrace]) -> str:
    blamed = suspects(traces, _is_ready)
    return f"the engine hangs on {_device_names(blamed, plan, meshes)}: {cause}; {_DOCTOR}"


def cause_of(error: BaseException) -> str:
    """Returns an error's type and message on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}".removesuffix(": ")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):  # which one JAX raises depends on the call
        return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def suspects(traces: Iterable[StepTrace], is_sound: Callable[[jax.Array, int], bool]) -> list[DeviceMesh]:
    """Returns the meshes on which the oldest bad step may have gone wrong.

    A fault spreads to the later pipeline stages. So a mesh whose last result is sound is cleared, and so is one that
    runs only after the first bad result.
    """
    for trace in traces:
        last_stage = {mesh: index for index, mesh in enumerate(trace.meshes)}
        for mesh in sorted(last_stage, key=last_stage.__getitem__):
            result = trace.results.get(mesh)
            if result is None or (isinstance(result, jax.Array) and not is_sound(result, trace.rows)):
                visited = dict.fromkeys(trace.meshes[: last_stage[mesh] + 1])
                return [other for other in visited if last_stage[other] >= last_stage[mesh]]
    return []


def _device_names(blamed: Sequence[DeviceMesh], plan: Plan, meshes: Meshes) -> str:
    """Names the blamed devices, or else all in use. The projector counts with the first stage, which reads its rows."""
    groups = [group for group in plan.groups if meshes[group] in blamed] or plan.groups
    devices = list(itertools.chain(*groups))
    if plan.projector and plan.device_map.embedding in groups:
        devices.append(plan.projector_device)
    return " or ".join(map(str, dict.fromkeys(devices)))


def _is_ready(result: Any, _rows: int) -> bool:
    try:
        return bool(result.is_ready())
    except jax.errors.JaxRuntimeError:
        return False


def _has_no_error(result: Any, _rows: int) -> bool:
    """Checks a result without waiting for it, since a device may hang on one that has failed."""
    try:
        if result.is_ready():
            result.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True


def _is_finite(result: jax.Array, rows: int) -> bool:
    return _has_no_error(result, rows) and bool(np.isfinite(np.asarray(result)[:rows]).all())
