"""Builds device maps from the device options.

Fitting decides what the options leave open: how the layers are partitioned, and what else is offloaded to the host.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinfer.devices.devices import DeviceGroup
from jinfer.errors import RequestError
from jinfer.models.config import TABLE
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.tensors import TensorSpec
from jinfer.options.devices import overrides
from jinfer.planner.device_map import EMBEDDING, DeviceMap
from jinfer.planner.inputs import PlanInputs
from jinfer.planner.sharding import refusal


class Offload(NamedTuple):
    """The part of a model that runs on the host."""

    layers: int = 0  # The first so many layers.
    experts: frozenset[int] = frozenset()  # The experts of these layers.


class DeviceMapBuilder:
    """Interprets -sm, -ts, -ngl, --cpu-moe and -ot, and their counterparts for drafters.

    The layers that are not offloaded run through a `pipeline` of device groups, which is empty if all run on the host.
    `shares` has each group's share of the layers, unless that is left to fitting. `notes` says what had no effect.
    """

    def __init__(self, inputs: PlanInputs) -> None:
        self._options = inputs.devices
        self._machine = inputs.machine
        self._config = inputs.sizes.config
        self._host: DeviceGroup = (inputs.machine.host,)
        self.notes: list[str] = []
        self.pipeline, self.shares = self._choose_pipeline(inputs)
        self.requested_offload = self._requested_offload()
        self._overridden = self._match_overrides(self._options.override_tensor, inputs.sizes.tensors, "-ot")
        self._drafters = [self._place_drafter(file) for file in inputs.drafters]

    def build(self, pipeline: Sequence[DeviceGroup], ends: Sequence[int], offload: Offload) -> DeviceMap:
        """Gives each group of the pipeline the layers up to its end, and the last group the head too."""
        by_layer = [self._host] * (offload.layers if pipeline else self._config.layers)
        for group, end in zip(pipeline, ends, strict=True):
            by_layer += [group] * (end - len(by_layer))
        pinned = self.pinned(offload)
        head = 2 * len(by_layer)
        return DeviceMap(
            embedding=pinned.get(EMBEDDING, by_layer[0]),
            sublayers=tuple(pinned.get(sublayer, by_layer[sublayer // 2]) for sublayer in range(head)),
            head=pinned.get(head, pipeline[-1] if pipeline else self._host),
        )

    def pinned(self, offload: Offload) -> dict[int, DeviceGroup]:
        """Returns the groups of the sublayers that do not follow their layer: offloaded experts, and matches of -ot."""
        return {2 * layer + 1: self._host for layer in offload.experts} | self._overridden

    def layer_ends(self, shares: Sequence[float], offload: Offload) -> list[int]:
        """Divides the layers that are not offloaded by these shares, and returns where each share ends."""
        sums = list(itertools.accumulate(shares))
        count = self._config.layers - offload.layers
        return [offload.layers + int(count * (part / sums[-1]) + 0.5) for part in sums]

    def drafter_groups(self, pipeline: Sequence[DeviceGroup], device_map: DeviceMap) -> tuple[DeviceGroup, ...]:
        default = pipeline[-1] if pipeline and self._options.spec_draft_ngl else device_map.head
        return tuple(group or default for group in self._drafters)

    def _requested_offload(self) -> Offload:
        options = self._options
        layers = self._config.layers
        whole_layers = 0 if options.n_gpu_layers is None else max(0, layers - options.n_gpu_layers)
        if not self._config.experts:
            return Offload(whole_layers)
        expert_layers = layers if options.cpu_moe else min(layers, options.n_cpu_moe or 0)
        return Offload(whole_layers, frozenset(range(expert_layers)))

    def _choose_pipeline(self, inputs: PlanInputs) -> tuple[list[DeviceGroup], list[float]]:
        options = self._options
        devices = self._machine.devices
        if options.n_gpu_layers == 0:
            devices = ()
        elif options.split_mode == "none":
            devices = devices[:1]
        elif devices and any(options.tensor_split[len(devices) :]):
            self.notes.append(f"-ts has {len(options.tensor_split)} shares, of which the first {len(devices)} are used")
        shares = options.shares(len(devices))
        used = tuple(itertools.compress(devices, shares)) if shares else devices
        if options.split_mode != "tensor" or not used:
            return [(device,) for device in used], [share for share in shares if share]
        reason = refusal(inputs.sizes.tensors, len(used))
        if reason:
            raise RequestError(reason)
        if len(set(shares) - {0}) > 1:
            self.notes.append("tensor parallelism is always even, whatever -ts says; for unequal shares, use -sm layer")
        return [used], [1]

    def _match_overrides(
        self, rules: tuple[str, ...], sublayers: Mapping[TensorSpec, int], flag: str
    ) -> dict[int, DeviceGroup]:
        """Places each sublayer by the first rule that matches any of its tensors."""
        found: dict[int, DeviceGroup] = {}
        for pattern, name in overrides(rules):
            matches = [sublayer for tensor, sublayer in sublayers.items() if pattern.search(tensor.name)]
            group = (self._machine.named(name),)
            # The n-gram table is in no sublayer. It stays on the host, whatever the rules say.
            is_table_rule = group == self._host and self._config.ngrams is not None and pattern.search(TABLE)
            if not matches and not is_table_rule:
                self.notes.append(f"{flag} {pattern.pattern}={name} matches no tensor")
            found = dict.fromkeys(matches, group) | found
        return found

    def _place_drafter(self, file: DraftFile) -> DeviceGroup | None:
        """Returns a drafter's group, or None for the default. An option that would move a part of it moves it all."""
        options = self._options
        sublayers = dict.fromkeys(file.tensors, EMBEDDING)  # All of a drafter counts as one sublayer.
        group = self._match_overrides(options.spec_draft_override_tensor, sublayers, "-otd").get(EMBEDDING)
        if group is None and file.config.experts and (options.spec_draft_cpu_moe or options.spec_draft_n_cpu_moe):
            group = self._host
        if group:
            self.notes.append(f"a drafter is never split, so all of it lies on {group[0].name}")
            return group
        if options.spec_draft_ngl == 0:
            return self._host
        layers = len(file.spec.layers)
        if self.pipeline and options.spec_draft_ngl and options.spec_draft_ngl < layers:
            self.notes.append(f"a drafter is never split, so -ngld {options.spec_draft_ngl} takes all {layers} layers")
        return self._named_drafter_group()

    def _named_drafter_group(self) -> DeviceGroup | None:
        """Returns the tensor-parallel group whose devices -devd names, or else its first device, if it has any."""
        named = tuple(dict.fromkeys(map(self._machine.named, self._options.spec_draft_device)))
        for group in self.pipeline:
            if len(group) > 1 and set(group) == set(named):
                return group
        if len(named) > 1:
            self.notes.append(f"a drafter is never split, so all of it lies on {named[0].name}")
        return named[:1] or None
