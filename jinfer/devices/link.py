"""Proves the links between GPUs before a model relies on them. On some boards, a GPU that reaches into another's
memory crashes, hangs, or gets wrong bytes without any error."""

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

TRIAL, SECONDS = "jinfer.devices.all_reduce_check", 60  # for one size, with the start of its process
SIZES = 5120, 512 * 5120  # values, as of one token and of a prefill's step: NCCL moves them in different ways
NO_PEERS = {"NCCL_P2P_DISABLE": "1"}
_proven: set[tuple[str, ...]] = set()


def check_links(groups: Sequence[DeviceGroup]) -> None:
    """Of this process's GPUs: the sums within each group, and the copies between groups."""
    if "GGML_CUDA_ALLREDUCE" in os.environ:
        log.info("GGML_CUDA_ALLREDUCE has no effect: XLA does the sums, and a link between GPUs is proved first")
    gpus = [
        [device for device in group if not device.is_host and device.process == jax.process_index()] for group in groups
    ]
    for group in gpus:
        if len(group) > 1:
            check_all_reduce(group)
    pairs = (pair for two in itertools.permutations(gpus, 2) for pair in itertools.product(*two))
    for source, target in dict.fromkeys(pairs):
        if source != target:
            check_copies(source, target)


def check_all_reduce(group: Sequence[Device]) -> None:
    """NCCL reads its variables at a process's first collective, so this must come before that."""
    if (names := tuple(device.name for device in group)) in _proven:
        return
    gpus = " and ".join(map(str, group))
    if len({getattr(jax_device(device), "compute_capability", None) for device in group}) > 1:
        raise JinferError(f"a tensor split runs one program, but {gpus} differ in architecture; use -sm layer")
    if reason := obstacle_to_sums(group):
        raise JinferError(f"a tensor split cannot run on {gpus}: {reason}")
    log.info("checking the link between %s", " and ".join(names))
    if failure := _try_sums(group, {}):
        if NO_PEERS.keys() & os.environ.keys():
            raise _refusal(gpus, f"with NCCL_P2P_DISABLE={os.environ['NCCL_P2P_DISABLE']} {failure}")
        if second := _try_sums(group, NO_PEERS):
            raise _refusal(gpus, f"{failure}; and with NCCL_P2P_DISABLE=1 {second}")
        os.environ.update(NO_PEERS)
        log.warning(
            "the direct link between %s fails (%s), so sums go through host memory, with NCCL_P2P_DISABLE=1; "
            "set that yourself to skip this attempt", gpus, failure,
        )  # fmt: skip
    _proven.add(names)


def obstacle_to_sums(group: Sequence[Device]) -> str | None:
    """Says why GPUs of one architecture cannot run an all-reduce in this process."""
    if all(has_collectives(jax_device(device)) for device in group):
        return None
    return (
        "only GPUs of the first one's architecture can run an all-reduce; "
        "put these first in CUDA_VISIBLE_DEVICES, or use -sm layer"
    )


def check_copies(source: Device, target: Device) -> None:
    """Has copies go through host memory if the direct link fails, and refuses the start if they fail that way too."""
    failure = try_copies(source, target)
    if not failure:
        return
    transfers.avoid_link(jax_device(source), jax_device(target))
    if second := try_copies(source, target):
        raise JinferError(f"{second}, even through host memory; test the GPUs with jinfer doctor, or use -sm none")
    log.warning(
        "%s, so copies between them go through host memory; the usual cause is the board's IOMMU or ACS", failure
    )


def try_copies(source: Device, target: Device) -> str | None:
    """Copies random bytes as a step would, and says what went wrong, if anything."""
    random = np.random.default_rng()  # so that what an earlier run has left in memory cannot pass
    for size in SIZES:
        sent = np.frombuffer(random.bytes(4 * size), np.uint32)
        try:
            arrived = _round_trip(sent, jax_device(source), jax_device(target))
        except jax.errors.JaxRuntimeError as error:
            return f"a copy from {source} to {target} fails ({' '.join(str(error).split())})"
        if wrong := int((arrived != sent).sum()):
            return f"a copy from {source} to {target} arrives with {wrong:,} of {size:,} values wrong"
    return None


def _round_trip(values: np.ndarray, source: Any, target: Any) -> np.ndarray:
    return np.asarray(transfers.put(jax.device_put(values, source), jax.sharding.SingleDeviceSharding(target)))


def _try_sums(group: Sequence[Device], variables: dict[str, str]) -> str | None:
    """What went wrong, if anything."""
    devices = [jax_device(device) for device in group]
    tasks = [f"{devices[0].platform} {len(devices)} {size}" for size in SIZES]
    with contextlib.closing(run_apart(TRIAL, tasks, SECONDS, environment_for(devices) | variables)) as results:
        return next((result["error"] for _, result in results if "error" in result), None)


def _refusal(gpus: str, failure: str) -> JinferError:
    return JinferError(f"a tensor split cannot run on {gpus}, since an all-reduce fails: {failure}; use -sm layer")
