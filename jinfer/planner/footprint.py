"""Computes the bytes that a plan takes on each device. Each figure is the most that its part will take."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from jinfer.devices.devices import Device, DeviceGroup
from jinfer.models.tensors import TensorSpec, matrices_in, tensors_in
from jinfer.planner.choices import PlanChoices
from jinfer.planner.working_memory import image_embedding_bytes, rollback_bytes, working_bytes

WEIGHTS = "weights"
DISPLACED = "displaced prompts"


@dataclass
class DeviceUsage:
    """One device's share of the weights, of a page of the KV cache, and of a sequence's recurrent state, in bytes."""

    weights: int = 0
    copied_weights: int = 0  # Those of the weights that tensor parallelism copies out of the mapped file.
    page: int = 0
    state: int = 0
    sublayers: dict[int, list[int]] = field(default_factory=dict)  # The model's, by the size of their device group.

    def add(self, group: DeviceGroup, weights: int, page: int = 0, state: int = 0) -> None:
        self.weights += weights
        if len(group) > 1:
            self.copied_weights += weights
        self.page += page
        self.state += state


def footprints(plan: PlanChoices) -> dict[Device, DeviceUsage]:
    """Returns what each device in use holds of the model and its drafters."""
    found = {device: DeviceUsage() for group in plan.groups for device in group}
    for group, sublayers in plan.device_map.sublayers_by_group.items():
        for device in group:
            table = plan.sizes.table(device.backend, len(group), plan.kv_types)
            found[device].add(group, *table[sublayers].sum(axis=0).tolist())
            found[device].sublayers[len(group)] = sublayers
    for sizes, group in zip(plan.drafter_sizes, plan.drafter_groups, strict=True):
        for device in group:
            table = sizes.table(device.backend, len(group), plan.kv_types)
            found[device].add(group, *table.sum(axis=0).tolist())
    for group, matrix in _copied_matrices(plan):
        for device in group:
            found[device].add(group, plan.sizes.tensor_bytes(matrix, device.backend, len(group)))
    return found


def usage(plan: PlanChoices, footprints: Mapping[Device, DeviceUsage]) -> dict[Device, dict[str, int]]:
    """Returns the bytes by device and part. The host is always listed, since prompts are swapped out to it.

    The parts' names are public, through `Plan.parts` and `jinfer plan --json`.
    """
    found = {
        device: {
            WEIGHTS: footprint.weights,
            "keys and values": plan.pages * footprint.page,
            "recurrent state": plan.parallel * footprint.state,
            "snapshots": (_state_count(plan) - plan.parallel) * footprint.state,
            "working memory": working_bytes(plan, device, footprint.sublayers),
        }
        for device, footprint in footprints.items()
    }
    host = found.setdefault(plan.machine.host, {})
    if plan.projector:
        device = plan.projector_device
        found[device]["projector"] = plan.projector.bytes_on(device.backend.weight_bytes, device.is_host)
        host["encoded pictures"] = 4 * plan.encoded_rows * plan.config.width
        for device in plan.device_map.embedding:  # It has the blank image embeddings, and those of each step in flight.
            found[device]["working memory"] += (3 + plan.pipeline_depth) * image_embedding_bytes(plan)
    host[DISPLACED] = plan.cache_ram_bytes
    return found


def sublayer_bytes(plan: PlanChoices, device: Device) -> np.ndarray:
    """Returns what each sublayer would add to a device that held it alone. The head and the embedding are left out."""
    weights, page, state = plan.sizes.table(device.backend, 1, plan.kv_types)[:-2].T
    rollback = np.where(state > 0, rollback_bytes(plan, plan.config), 0)
    return np.asarray(weights + plan.pages * page + _state_count(plan) * state + rollback)


def _state_count(plan: PlanChoices) -> int:
    """Counts the recurrent states in memory. Beside the slots, one snapshot may be in transit."""
    return plan.state_slots + 1 if plan.snapshots else plan.state_slots


def _copied_matrices(plan: PlanChoices) -> set[tuple[DeviceGroup, TensorSpec]]:
    """Returns the model's matrices that a tied head or a drafter needs on another group than their own."""
    device_map = plan.device_map
    needed = {(device_map.head, matrix) for matrix in matrices_in(tensors_in(plan.spec.tensors().head))}
    for file, group in zip(plan.drafters, plan.drafter_groups, strict=True):
        needed |= {(group, matrix) for matrix in matrices_in(file.borrowed)}
    return {(group, matrix) for group, matrix in needed if group != device_map.group_of(plan.sizes.tensors[matrix])}
