"""Why the engine has failed, and on which devices. `trails` are those of the steps under way, the oldest first."""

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
from jinfer.planner.plan import Plan

_DOCTOR = "`jinfer doctor` tests the hardware"


class NotFiniteError(Exception):
    """A step has given values that are not finite. They come before any sampler, so no option can be their cause."""


def of_error(
    error: Exception, plan: Plan, meshes: Mapping[DeviceGroup, DeviceMesh], trails: Sequence[StepTrace]
) -> str:
    if isinstance(error, NotFiniteError):
        blamed = suspects(trails[:1], _is_finite)
        if not blamed and all(isinstance(result, jax.Array) for result in trails[0].results.values()):
            blamed = [meshes[plan.device_map.head]]
        cause = f"{error}; the device or the model's file is faulty, and {_DOCTOR}"
    else:
        blamed, is_devices = (
            suspects(trails, _has_no_error),
            isinstance(error, jax.errors.JaxRuntimeError | DeviceError),
        )
        cause = cause_of(error) + f"; {_DOCTOR}" * is_devices
    return f"the engine failed on {_named(blamed, plan, meshes)}: {cause}"


def of_hang(cause: str, plan: Plan, meshes: Mapping[DeviceGroup, DeviceMesh], trails: Sequence[StepTrace]) -> str:
    return f"the engine hangs on {_named(suspects(trails, _has_arrived), plan, meshes)}: {cause}; {_DOCTOR}"


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JaxRuntimeError | ValueError):  # which JAX raises depends on the call
        return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def suspects(trails: Iterable[StepTrace], is_sound: Callable[[jax.Array, int], bool]) -> list[DeviceMesh]:
    """Where the oldest step that went wrong may have begun to. A fault spreads to the stages after it, so a mesh whose
    last result is sound is cleared, and one that comes only after the first bad result is a victim."""
    for trail in trails:
        ends = {mesh: index for index, mesh in enumerate(trail.meshes)}
        for mesh in sorted(ends, key=ends.__getitem__):
            result = trail.results.get(mesh)
            if result is None or (isinstance(result, jax.Array) and not is_sound(result, trail.rows)):
                return [each for each in dict.fromkeys(trail.meshes[: ends[mesh] + 1]) if ends[each] >= ends[mesh]]
    return []


def _named(blamed: Sequence[DeviceMesh], plan: Plan, meshes: Mapping[DeviceGroup, DeviceMesh]) -> str:
    """With nobody to blame, all that are in use. The projector counts with the first stage, which takes its rows."""
    groups = [group for group in plan.groups if meshes[group] in blamed] or plan.groups
    projector = [plan.projector_device] if plan.projector and plan.device_map.embedding in groups else []
    return " or ".join(map(str, dict.fromkeys(itertools.chain(*groups, projector))))


def _has_arrived(result: Any, _: int) -> bool:
    """It does not wait."""
    try:
        return bool(result.is_ready())
    except jax.errors.JaxRuntimeError:
        return False


def _has_no_error(result: Any, _: int) -> bool:
    """It does not wait either, since a device may hang on one that has failed."""
    try:
        if result.is_ready():
            result.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError):
        return False
    return True


def _is_finite(result: jax.Array, rows: int) -> bool:
    return _has_no_error(result, rows) and bool(np.isfinite(np.asarray(result)[:rows]).all())
