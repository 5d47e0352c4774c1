"""One way to place the model, which fitting shrinks and grows."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jinfer.devices.devices import Device, DeviceGroup
from jinfer.planner.budget import balances, shortfalls, usable_bytes
from jinfer.planner.device_map_builder import Arrangement, Offload
from jinfer.planner.footprint import block_bytes
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.partition import even_fill
from jinfer.planner.plan import MIB, Plan
from jinfer.planner.working_memory import hidden_bytes

DEFAULT_CACHE_RAM, DEFAULT_CHECKPOINT_RAM = 8192 * MIB, 1024 * MIB


@dataclass(frozen=True, eq=False)
class Candidate:
    inputs: PlanInputs
    arrangement: Arrangement
    chain: Sequence[DeviceGroup]
    offload: Offload

    @cached_property
    def least(self) -> Plan:
        """With what the user has set, and as little as may be of the rest."""
        budget, plan = self.inputs.options.checkpoint_ram, self._plan(self.inputs.contexts[0], 0)
        if not (budget and plan.state_bytes):
            return plan
        return self._plan(plan.context, min(self.inputs.options.ctx_checkpoints, budget * MIB // plan.state_bytes))

    @cached_property
    def shortfalls(self) -> dict[Device, int]:
        return shortfalls(self.inputs, self.least)

    @cached_property
    def grown(self) -> Plan:
        """What is spare goes to snapshots, then to the context, then to displaced prompts."""
        options, contexts, snapshots = self.inputs.options, self.inputs.contexts, self._snapshots()
        too_long = bisect.bisect(contexts, False, 1, key=lambda n: not self._fits(self._plan(n, snapshots)))
        plan = self._plan(contexts[too_long - 1], snapshots)
        if options.cache_ram not in (None, -1):
            return plan
        left = balances(self.inputs, plan)[plan.machine.host].spare
        return replace(plan, cache_ram_bytes=left if options.cache_ram else min(left, DEFAULT_CACHE_RAM))

    def offloaded(self) -> "Candidate":
        """With as little more on the host as lets the GPUs hold the rest: experts first, then whole layers."""
        config, found, gpus = self.inputs.sizes.config, self, [device for group in self.chain for device in group]
        runs = [(gpus, range(config.layers))]
        if shares := self.arrangement.shares:  # the cut is fixed, so each group must shed its own
            ends = self.arrangement.ends(shares, self.offload)
            runs = list(zip(map(list, self.chain), map(range, [0, *ends], ends), strict=True))
        for devices, layers in runs if config.experts else ():
            found = found._shed(devices, len(layers), lambda o, n, run=layers: Offload(0, o.experts | {*run[:n]}))
        return found._shed(gpus, config.layers - 1, lambda offload, count: Offload(count, offload.experts))

    def _shed(self, gpus: Sequence[Device], most: int, more: Callable[..., Offload]) -> "Candidate":
        """With the fewest steps of `more`, up to the `most`, that make these GPUs suffice."""

        def suffices(count: int) -> bool:
            return replace(self, offload=more(self.offload, count)).shortfalls.keys().isdisjoint(gpus)

        count = 0 if suffices(0) else bisect.bisect(range(most), False, key=suffices)
        return replace(self, offload=more(self.offload, count))

    def _snapshots(self) -> int:
        """Unless their memory is set, they get half of what is spare, up to a limit for each device."""
        plan, options = self.least, self.inputs.options
        if options.checkpoint_ram is not None or not plan.state_bytes:
            return plan.snapshots
        counts, limit = [options.ctx_checkpoints], 0
        for memory, (spare, _) in balances(self.inputs, plan).items():
            if state := sum(plan.footprints[each].state for each in plan.memories[memory] if each in plan.footprints):
                counts.append(spare // 2 // state)
                # On the host, a context that shrinks to fit leaves no room for displaced snapshots, so more stay.
                limit += DEFAULT_CHECKPOINT_RAM * (1 + memory.is_host)
        return min(*counts, limit // plan.state_bytes)

    def _fits(self, plan: Plan) -> bool:
        return not shortfalls(self.inputs, plan)

    def _plan(self, context: int, snapshots: int) -> Plan:
        """Without -ts, devices with memories of their own are filled in proportion, and others get equal shares."""
        plan, ends = self._even
        plan, chain = replace(plan, context=context, snapshots=snapshots), self._used
        if self.arrangement.shares or len(chain) < 2 or not all(group[0] in plan.memories for group in chain):
            return plan
        first, costs = self.offload.layers, [self._layer_bytes(plan, group) for group in chain]
        runs = zip(chain, costs, [first, *ends], ends, strict=False)
        fixed = [plan.total(group[0]) - int(cost[start:end].sum()) for group, cost, start, end in runs]
        rooms = [usable_bytes(self.inputs, group[0]) for group in chain]
        ends = [first + end for end in even_fill([cost[first:] for cost in costs], fixed, rooms)]
        return replace(plan, device_map=self.arrangement.layout(chain, ends, self.offload))

    def _layer_bytes(self, plan: Plan, group: DeviceGroup) -> np.ndarray:
        """A block that is pinned elsewhere costs only the stage that follows it."""
        blocks = block_bytes(plan, group[0])
        for block, place in self.arrangement.pinned(self.offload).items():
            if 0 <= block < len(blocks):
                blocks[block] = hidden_bytes(plan) * (place != group)
        return np.asarray(blocks[::2] + blocks[1::2])

    @property
    def _used(self) -> Sequence[DeviceGroup]:
        """Unless the user has set the shares, each group has a layer."""
        return self.chain[: None if self.arrangement.shares else self.inputs.sizes.config.layers - self.offload.layers]

    @cached_property
    def _even(self) -> tuple[Plan, list[int]]:
        """The plan with the layers cut by -ts, or evenly, and the ends of that cut."""
        inputs, options, chain = self.inputs, self.inputs.options, self._used
        ends = self.arrangement.ends(self.arrangement.shares or [1] * len(chain), self.offload)
        layout = self.arrangement.layout(chain, ends, self.offload)
        named = {device for group in layout.sublayers for device in group} - {inputs.machine.host}
        return Plan(
            header=inputs.header,
            sizes=inputs.sizes,
            machine=inputs.machine,
            device_map=layout,
            context=inputs.contexts[0],
            parallel=options.parallel,
            step_tokens=min(options.ubatch_size, options.batch_size or options.ubatch_size),
            kv_types=(options.cache_type_k, options.cache_type_v),
            snapshot_step=options.checkpoint_min_step,
            unified=options.kv_unified,
            cache_ram_bytes=max(0, options.cache_ram or 0) * MIB,
            projector=inputs.projector,
            offloads_projector=options.mmproj_offload,
            lag=int(not layout.head[0].is_host or len(named) > 1),
            drafts=inputs.drafts,
            drafters=tuple(inputs.drafters),
            drafter_sizes=tuple(inputs.drafters.values()),
            drafter_groups=self.arrangement.drafter_groups(chain, layout),
        ), ends
