"""Holds a plan against the free memory."""

from dataclasses import replace
from typing import NamedTuple

from jinfer.devices.devices import Device
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.plan import MIB, Plan

DEFAULT_MARGIN = 1024 * MIB


class Balance(NamedTuple):
    """Of one memory."""

    spare: int  # for more pages, snapshots or displaced prompts
    lacking: int  # how much more free memory the plan needs


def usable_bytes(inputs: PlanInputs, memory: Device) -> int:
    """Its free memory, less --fit-target. What has no place in a list, as the host, gets the largest."""
    target, devices = inputs.options.fit_target, inputs.machine.devices
    margins = () if target is None else (target,) if isinstance(target, int) else target
    if memory in devices and len(margins) > 1:
        margins = margins[devices.index(memory) :][:1]
    return memory.free_bytes - (max(margins) * MIB if margins else min(DEFAULT_MARGIN, memory.free_bytes // 4))


def balances(inputs: PlanInputs, plan: Plan) -> dict[Device, Balance]:
    return {memory: _balance(inputs, plan, memory) for memory in plan.memories}


def shortfalls(inputs: PlanInputs, plan: Plan) -> dict[Device, int]:
    return {memory: lacking for memory, (_, lacking) in balances(inputs, plan).items() if lacking}


def _balance(inputs: PlanInputs, plan: Plan, memory: Device) -> Balance:
    usable, total = usable_bytes(inputs, memory), plan.total(memory)
    whole = Balance(max(0, usable - total), total and max(0, total - usable))
    held = [plan.footprints[device] for device in plan.memories[memory] if device in plan.footprints]
    if not (mapped := memory.is_host * sum(each.weights - each.copied_weights for each in held)):
        return whole
    least = replace(plan, context=min(plan.context, inputs.options.fit_ctx), snapshots=0, cache_ram_bytes=0)
    # Weights that do not fit beside the least context stay in the file, and half of what is left caches them.
    copied = sum(each.copied_weights for each in held)
    surplus = usable - copied - 2 * (total - mapped - copied)
    if least.total(memory) <= usable + max(0, -surplus):
        return whole
    return Balance(max(0, surplus) // 2, max(0, -surplus))
