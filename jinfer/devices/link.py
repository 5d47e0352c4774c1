"""Checks the links between GPUs before a model relies on them.

On some boards, peer-to-peer access to another GPU's memory crashes, hangs, or gives wrong bytes without any error.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinfer.backends.isolation import environment_for, run_apart
from jinfer.devices import transfers
from jinfer.devices.clients import has_collectives
from jinfer.devices.devices import Device, DeviceGroup, jax_device
from jinfer.errors import JinferError

log = logging.getLogger(__name__)

CHECK_MODULE = "jinfer.devices.all_reduce_check"
CHECK_SECONDS = 60  # For one size, including the start of its process.
SIZES = 5120, 512 * 5120  # The values of one token and of a prefill step, which NCCL moves in different ways.
NO_P2P = {"NCCL_P2P_DISABLE": "1"}
_checked: set[tuple[str, ...]] = set()


def check_links(groups: Sequence[DeviceGroup]) -> None:
    """Checks an all-reduce within each group, and copies between groups, for the GPUs of this process."""
    if "GGML_CUDA_ALLREDUCE" in os.environ:
        log.info("GGML_CUDA_ALLREDUCE has no effect: XLA runs the all-reduce, and the links are checked first")
    gpus = [
        [device for device in group if not device.is_host and device.process == jax.process_index()] for group in groups
    ]
    for group in gpus:
        if len(group) > 1:
            check_all_reduce(group)
    pairs: list[tuple[Device, Device]] = []
    for sources, targets in itertools.permutations(gpus, 2):
        pairs += itertools.product(sources, targets)
    for source, target in dict.fromkeys(pairs):
        if source != target:
            check_copies(source, target)


def check_all_reduce(group: Sequence[Device]) -> None:
    """Checks an all-reduce over a group, and turns off NCCL's peer-to-peer transfers if only that makes it work.

    NCCL reads its variables at a process's first collective, so this must come before that.
    """
    names = tuple(device.name for device in group)
    if names in _checked:
        return
    gpus = " and ".join(map(str, group))
    if len({getattr(jax_device(device), "compute_capability", None) for device in group}) > 1:
        raise JinferError(f"tensor parallelism runs one program, but {gpus} differ in architecture; use -sm layer")
    reason = why_no_all_reduce(group)
    if reason:
        raise JinferError(f"tensor parallelism cannot run on {gpus}: {reason}")
    log.info("checking the link between %s", " and ".join(names))
    failure = _try_all_reduce(group, {})
    if failure:
        if "NCCL_P2P_DISABLE" in os.environ:
            raise _refusal(gpus, f"with NCCL_P2P_DISABLE={os.environ['NCCL_P2P_DISABLE']} {failure}")
        host_failure = _try_all_reduce(group, NO_P2P)
        if host_failure:
            raise _refusal(gpus, f"{failure}; and with NCCL_P2P_DISABLE=1 {host_failure}")
        os.environ.update(NO_P2P)
        log.warning(
            "the direct link between %s fails (%s), so all-reduces go through host memory, with NCCL_P2P_DISABLE=1; "
            "set that yourself to skip this attempt", gpus, failure,
        )  # fmt: skip
    _checked.add(names)


def why_no_all_reduce(group: Sequence[Device]) -> str | None:
    """Says why GPUs of one architecture cannot run an all-reduce in this process."""
    if all(has_collectives(jax_device(device)) for device in group):
        return None
    return (
        "only GPUs of the first one's architecture can run an all-reduce; "
        "put these first in CUDA_VISIBLE_DEVICES, or use -sm layer"
    )


def check_copies(source: Device, target: Device) -> None:
    """Routes copies through host memory if the direct link fails, and refuses the start if they fail that way too."""
    failure = try_copies(source, target)
    if not failure:
        return
    transfers.avoid_link(jax_device(source), jax_device(target))
    host_failure = try_copies(source, target)
    if host_failure:
        raise JinferError(
            f"{host_failure}, even through host memory; test the GPUs with jinfer doctor, or use -sm none"
        )
    log.warning(
        "%s, so copies between them go through host memory; the usual cause is the board's IOMMU or ACS", failure
    )


def try_copies(source: Device, target: Device) -> str | None:
    """Copies random bytes as a step would, and says what went wrong, if anything."""
    random = np.random.default_rng()  # It has no seed, so that data left by an earlier run cannot pass.
    for size in SIZES:
        sent = np.frombuffer(random.bytes(4 * size), np.uint32)
        try:
            arrived = _round_trip(sent, jax_device(source), jax_device(target))
        except jax.errors.JaxRuntimeError as error:
            return f"a copy from {source} to {target} fails ({' '.join(str(error).split())})"
        wrong = int((arrived != sent).sum())
        if wrong:
            return f"a copy from {source} to {target} arrives with {wrong:,} of {size:,} values wrong"
    return None


def _round_trip(values: np.ndarray, source: Any, target: Any) -> np.ndarray:
    return np.asarray(transfers.put(jax.device_put(values, source), jax.sharding.SingleDeviceSharding(target)))


def _try_all_reduce(group: Sequence[Device], variables: dict[str, str]) -> str | None:
    """Runs the all-reduce in a subprocess, with these environment variables, and says what went wrong, if anything."""
    devices = [jax_device(device) for device in group]
    tasks = [f"{devices[0].platform} {len(devices)} {size}" for size in SIZES]
    with contextlib.closing(
        run_apart(CHECK_MODULE, tasks, CHECK_SECONDS, environment_for(devices) | variables)
    ) as results:
        return next((result["error"] for _, result in results if "error" in result), None)


def _refusal(gpus: str, failure: str) -> JinferError:
    return JinferError(f"tensor parallelism cannot run on {gpus}, since an all-reduce fails: {failure}; use -sm layer")
