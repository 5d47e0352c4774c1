"""A candidate placement of the model, with the smallest and the largest plan that it allows."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jinfer.devices.devices import Device, DeviceGroup
from jinfer.planner.budget import balances, shortfalls, usable_bytes
from jinfer.planner.device_map_builder import DeviceMapBuilder, Offload
from jinfer.planner.footprint import sublayer_bytes
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.partition import partition_layers
from jinfer.planner.plan import MIB, Plan
from jinfer.planner.working_memory import hidden_bytes

DEFAULT_CACHE_RAM = 8192 * MIB
DEFAULT_CHECKPOINT_RAM = 1024 * MIB


@dataclass(frozen=True, eq=False)
class Candidate:
    """A choice of pipeline and of what is offloaded to the host. Fitting compares several."""

    inputs: PlanInputs
    builder: DeviceMapBuilder
    pipeline: Sequence[DeviceGroup]
    offload: Offload

    @property
    def offloads_more(self) -> bool:
        """Whether more lies on the host than the user asked for."""
        return self.offload != self.builder.requested_offload

    @cached_property
    def smallest_plan(self) -> Plan:
        """The plan with what the user has set, and as little as possible of the rest."""
        options = self.inputs.options
        plan = self._plan(self.inputs.contexts[0], snapshots=0)
        if not (options.checkpoint_ram and plan.state_bytes):
            return plan
        snapshots = min(options.ctx_checkpoints, options.checkpoint_ram * MIB // plan.state_bytes)
        return self._plan(plan.context, snapshots)

    @cached_property
    def shortfalls(self) -> dict[Device, int]:
        return shortfalls(self.inputs, self.smallest_plan)

    @cached_property
    def largest_plan(self) -> Plan:
        """The plan that gives the spare memory to snapshots, then to the context, then to swapped-out prompts."""
        cache_ram = self.inputs.options.cache_ram
        contexts = self.inputs.contexts
        snapshots = self._snapshots()

        def is_too_long(context: int) -> bool:
            return bool(shortfalls(self.inputs, self._plan(context, snapshots)))

        first_too_long = bisect.bisect_left(contexts, True, lo=1, key=is_too_long)
        plan = self._plan(contexts[first_too_long - 1], snapshots)
        if cache_ram not in (None, -1):
            return plan
        spare = balances(self.inputs, plan)[plan.machine.host].spare
        return replace(plan, cache_ram_bytes=spare if cache_ram == -1 else min(spare, DEFAULT_CACHE_RAM))

    def offloaded(self) -> "Candidate":
        """Offloads as little more to the host as lets the GPUs hold the rest: experts first, then whole layers."""
        config = self.inputs.sizes.config
        gpus = tuple(device for group in self.pipeline for device in group)
        stages = [(gpus, range(config.layers))]
        if self.builder.shares:  # The partition is fixed, so each group must offload its own experts.
            ends = self.builder.layer_ends(self.builder.shares, self.offload)
            layer_ranges = [range(start, end) for start, end in itertools.pairwise([0, *ends])]
            stages = list(zip(self.pipeline, layer_ranges, strict=True))
        found = self
        if config.experts:
            for devices, layers in stages:
                experts = [found.offload.experts.union(layers[:count]) for count in range(len(layers) + 1)]
                found = found._first_that_fits(devices, [Offload(experts=each) for each in experts])
        return found._first_that_fits(gpus, [Offload(count, found.offload.experts) for count in range(config.layers)])

    def _first_that_fits(self, gpus: Sequence[Device], offloads: Sequence[Offload]) -> "Candidate":
        """Takes the first of these growing offloads with which the GPUs lack nothing, or else the last."""

        def fits(offload: Offload) -> bool:
            return replace(self, offload=offload).shortfalls.keys().isdisjoint(gpus)

        index = 0 if fits(offloads[0]) else bisect.bisect_left(offloads, True, hi=len(offloads) - 1, key=fits)
        return replace(self, offload=offloads[index])

    def _snapshots(self) -> int:
        """Counts the snapshots. Without --checkpoint-ram they get half of the spare memory, up to a limit."""
        plan = self.smallest_plan
        options = self.inputs.options
        if options.checkpoint_ram is not None or not plan.state_bytes:
            return plan.snapshots
        count = options.ctx_checkpoints
        limit = 0
        for memory, balance in balances(self.inputs, plan).items():
            state = sum(footprint.state for footprint in plan.footprints_in(memory))
            if state:
                count = min(count, balance.spare // 2 // state)
                # On the host, a context that shrinks to fit leaves no room to swap snapshots out, so more stay.
                limit += 2 * DEFAULT_CHECKPOINT_RAM if memory.is_host else DEFAULT_CHECKPOINT_RAM
        return min(count, limit // plan.state_bytes)

    def _plan(self, context: int, snapshots: int) -> Plan:
        """Makes a plan of these sizes, with the layers partitioned to suit them.

        Without -ts, devices with memory of their own are filled in proportion, and virtual ones get equal shares.
        """
        plan = replace(self._initial_plan, context=context, snapshots=snapshots)
        groups = self._used_groups
        if self.builder.shares or len(groups) < 2 or not all(group[0] in plan.memories for group in groups):
            return plan
        first = self.offload.layers
        costs = []
        fixed = []
        for group, (start, end) in zip(groups, itertools.pairwise([first, *self._initial_ends]), strict=True):
            layer_bytes = self._layer_bytes(plan, group)
            costs.append(layer_bytes[first:])
            fixed.append(plan.total(group[0]) - int(layer_bytes[start:end].sum()))
        capacities = [usable_bytes(self.inputs, group[0]) for group in groups]
        ends = [first + end for end in partition_layers(costs, fixed, capacities)]
        return replace(plan, device_map=self.builder.build(groups, ends, self.offload))

    def _layer_bytes(self, plan: Plan, group: DeviceGroup) -> np.ndarray:
        """Returns what each layer would take on a group. A sublayer pinned elsewhere costs only the stage after it."""
        costs = sublayer_bytes(plan, group[0])
        for sublayer, pinned_group in self.builder.pinned(self.offload).items():
            if 0 <= sublayer < len(costs):
                costs[sublayer] = 0 if pinned_group == group else hidden_bytes(plan)
        return np.asarray(costs[::2] + costs[1::2])

    @property
    def _used_groups(self) -> Sequence[DeviceGroup]:
        """The pipeline, shortened so that each group has a layer, unless the user has set the shares."""
        if self.builder.shares:
            return self.pipeline
        return self.pipeline[: self.inputs.sizes.config.layers - self.offload.layers]

    @cached_property
    def _initial_ends(self) -> list[int]:
        """Where each group's layers end, if they are divided by -ts, or else evenly."""
        shares = self.builder.shares or [1] * len(self._used_groups)
        return self.builder.layer_ends(shares, self.offload)

    @cached_property
    def _initial_plan(self) -> Plan:
        inputs = self.inputs
        options = inputs.options
        device_map = self.builder.build(self._used_groups, self._initial_ends, self.offload)
        layer_devices = {device for group in device_map.sublayers for device in group} - {inputs.machine.host}
        overlaps_steps = not device_map.head[0].is_host or len(layer_devices) > 1
        return Plan(
            header=inputs.header,
            sizes=inputs.sizes,
            machine=inputs.machine,
            device_map=device_map,
            context=inputs.contexts[0],
            parallel=options.parallel,
            step_tokens=min(options.ubatch_size, options.batch_size or options.ubatch_size),
            kv_types=(options.cache_type_k, options.cache_type_v),
            snapshot_step=options.checkpoint_min_step,
            unified=options.kv_unified,
            cache_ram_bytes=max(0, options.cache_ram or 0) * MIB,
            projector=inputs.projector,
            offloads_projector=options.mmproj_offload,
            lag=1 if overlaps_steps else 0,
            drafts=inputs.drafts,
            drafters=tuple(inputs.drafters),
            drafter_sizes=tuple(inputs.drafters.values()),
            drafter_groups=self.builder.drafter_groups(self._used_groups, device_map),
        )
