"""The bytes that a plan takes on each device. Each is the most that its part will take."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from jinfer.devices.devices import Device, DeviceGroup
from jinfer.models.tensors import TensorSpec, matrices_in, tensors_in
from jinfer.planner.working_memory import saved_bytes, working_bytes

if TYPE_CHECKING:
    from jinfer.planner.plan import Plan

WEIGHTS, DISPLACED = "weights", "displaced prompts"


@dataclass
class DeviceUsage:
    """Of one device."""

    weights: int = 0
    copied_weights: int = 0  # those of the weights that a tensor split copies out of the file
    page: int = 0
    state: int = 0
    blocks: dict[int, list[int]] = field(default_factory=dict)  # the model's, by the size of their group

    def add(self, count: int, weights: int, page: int = 0, state: int = 0) -> None:
        self.weights += weights
        self.copied_weights += weights * (count > 1)
        self.page += page
        self.state += state


def footprints(plan: "Plan") -> dict[Device, DeviceUsage]:
    held = {device: DeviceUsage() for group in plan.groups for device in group}
    for group, blocks in plan.device_map.sublayers_by_group.items():
        for device in group:
            table = plan.sizes.table(device.backend, len(group), plan.kv_types)
            held[device].add(len(group), *table[blocks].sum(axis=0).tolist())
            held[device].blocks[len(group)] = blocks
    for sizes, group in zip(plan.drafter_sizes, plan.drafter_groups, strict=True):
        for device in group:
            held[device].add(len(group), *sizes.table(device.backend, len(group), plan.kv_types).sum(axis=0).tolist())
    for group, matrix in _copies(plan):
        for device in group:
            held[device].add(len(group), plan.sizes.tensor_bytes(matrix, device.backend, len(group)))
    return held


def usage(plan: "Plan") -> dict[Device, dict[str, int]]:
    """By device and part. The host is always there, for the displaced prompts."""
    found = {
        device: {
            WEIGHTS: held.weights,
            "keys and values": plan.pages * held.page,
            "recurrent state": plan.parallel * held.state,
            "snapshots": (_states(plan) - plan.parallel) * held.state,
            "working memory": working_bytes(plan, device, held.blocks),
        }
        for device, held in plan.footprints.items()
    }
    host = found.setdefault(plan.machine.host, {})
    if plan.projector:
        device = plan.projector_device
        found[device]["projector"] = plan.projector.bytes_on(device.backend.weight_bytes, device.is_host)
        host["encoded pictures"] = 4 * plan.encoded_rows * plan.config.width
        for device in plan.device_map.embedding:  # the blank overlays, and that of each step under way
            found[device]["working memory"] += (3 + plan.pipeline_depth) * 4 * plan.step_tokens * plan.config.width
    host[DISPLACED] = plan.cache_ram_bytes
    return found


def block_bytes(plan: "Plan", device: Device) -> np.ndarray:
    """What each block of the layers would add to a device that held it alone."""
    table = plan.sizes.table(device.backend, 1, plan.kv_types)[:-2]
    saved = saved_bytes(plan, plan.config) * (table[:, 2] > 0)
    return np.asarray(table @ (1, plan.pages, _states(plan)) + saved)


def _states(plan: "Plan") -> int:
    return plan.state_slots + bool(plan.snapshots)  # and a snapshot on the move


def _copies(plan: "Plan") -> set[tuple[DeviceGroup, TensorSpec]]:
    """Gives the model's matrices that a tied head or a drafter needs where they do not lie."""
    needed = {(plan.device_map.head, matrix) for matrix in matrices_in(tensors_in(plan.spec.tensors().head))}
    for file, group in zip(plan.drafters, plan.drafter_groups, strict=True):
        needed |= {(group, matrix) for matrix in matrices_in(file.borrowed)}
    return {
        (group, matrix) for group, matrix in needed if group != plan.device_map.group_of(plan.sizes.tensors[matrix])
    }
