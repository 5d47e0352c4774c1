"""Compares what a plan needs with the free memory."""

from dataclasses import replace
from typing import NamedTuple

from jinfer.devices.devices import Device
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.plan import MIB, Plan

DEFAULT_MARGIN = 1024 * MIB


class Balance(NamedTuple):
    """What a plan leaves of one GPU's memory or one host's RAM, or what it lacks there."""

    spare: int  # These bytes may go to more pages, snapshots or swapped-out prompts.
    shortfall: int  # The plan needs so much more free memory.


def usable_bytes(inputs: PlanInputs, memory: Device) -> int:
    """Returns a device's free memory, less its margin from --fit-target.

    A device that has no place in a list of margins, such as the host, gets the largest of them.
    """
    target = inputs.options.fit_target
    devices = inputs.machine.devices
    margins = (target,) if isinstance(target, int) else target
    if margins and len(margins) > 1 and memory in devices:
        index = devices.index(memory)
        margins = margins[index : index + 1]
    if not margins:
        return memory.free_bytes - min(DEFAULT_MARGIN, memory.free_bytes // 4)
    return memory.free_bytes - max(margins) * MIB


def balances(inputs: PlanInputs, plan: Plan) -> dict[Device, Balance]:
    return {memory: _balance(inputs, plan, memory) for memory in plan.memories}


def shortfalls(inputs: PlanInputs, plan: Plan) -> dict[Device, int]:
    return {memory: balance.shortfall for memory, balance in balances(inputs, plan).items() if balance.shortfall}


def _balance(inputs: PlanInputs, plan: Plan, memory: Device) -> Balance:
    usable = usable_bytes(inputs, memory)
    total = plan.total(memory)
    all_resident = Balance(spare=max(0, usable - total), shortfall=max(0, total - usable) if total else 0)
    footprints = plan.footprints_in(memory)
    copied = sum(footprint.copied_weights for footprint in footprints)
    mapped = sum(footprint.weights for footprint in footprints) - copied
    if not (memory.is_host and mapped):
        return all_resident

    # Weights that do not fit beside the least context stay in the file, and half of what is left caches them.
    smallest = replace(plan, context=min(plan.context, inputs.options.fit_ctx), snapshots=0, cache_ram_bytes=0)
    surplus = usable - copied - 2 * (total - mapped - copied)
    streamed = Balance(spare=max(0, surplus) // 2, shortfall=max(0, -surplus))
    return all_resident if smallest.total(memory) <= usable + streamed.shortfall else streamed
