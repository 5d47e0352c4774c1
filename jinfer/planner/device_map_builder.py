"""From the options to a layout. Fitting decides what they leave open: the cut, and what else moves to the host."""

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
    """What lies on the host."""

    layers: int = 0  # the first so many
    experts: frozenset[int] = frozenset()  # of these layers


class Arrangement:
    """The layers that are not on the host run through a `chain` of groups, which is empty if there are none."""

    def __init__(self, inputs: PlanInputs) -> None:
        self._options, self._machine, config = inputs.devices, inputs.machine, inputs.sizes.config
        self._layers, self.notes = config.layers, list[str]()
        self._host: DeviceGroup = (inputs.machine.host,)
        self._has_table = config.ngrams is not None  # which is on the host, whatever -ot says
        self.chain, self.shares = self._choose_chain(inputs)
        on_gpus, experts = self._options.n_gpu_layers, self._options.n_cpu_moe or 0
        self.offload = Offload(
            0 if on_gpus is None else max(0, self._layers - on_gpus),
            frozenset(range(self._layers)[: None if self._options.cpu_moe else experts] if config.experts else ()),
        )
        self._overridden = self._override(self._options.override_tensor, inputs.sizes.tensors, "-ot")
        self._drafters = [self._place_drafter(file) for file in inputs.drafters]

    def layout(self, chain: Sequence[DeviceGroup], ends: Sequence[int], offload: Offload) -> DeviceMap:
        """Each group of the `chain` has the layers up to its end, and the last has the head."""
        homes = [self._host] * (offload.layers if chain else self._layers)
        for group, end in zip(chain, ends, strict=True):
            homes += [group] * (end - len(homes))
        blocks = [*(home for home in homes for _ in range(2)), chain[-1] if chain else self._host, homes[0]]
        for block, group in self.pinned(offload).items():
            blocks[block] = group
        return DeviceMap(blocks[EMBEDDING], tuple(blocks[:-2]), blocks[-2])

    def pinned(self, offload: Offload) -> dict[int, DeviceGroup]:
        """The blocks that do not follow their layer."""
        return {2 * layer + 1: self._host for layer in offload.experts} | self._overridden

    def ends(self, shares: Sequence[float], offload: Offload) -> list[int]:
        """The cut by these shares of the layers."""
        sums, count = list(itertools.accumulate(shares)), self._layers - offload.layers
        return [offload.layers + int(count * (part / sums[-1]) + 0.5) for part in sums]

    def drafter_groups(self, chain: Sequence[DeviceGroup], layout: DeviceMap) -> tuple[DeviceGroup, ...]:
        usual = chain[-1] if chain and self._options.spec_draft_ngl else layout.head
        return tuple(group or usual for group in self._drafters)

    def _choose_chain(self, inputs: PlanInputs) -> tuple[list[DeviceGroup], list[float]]:
        """With the shares of its groups, if the user has set them."""
        options, devices = self._options, self._machine.devices
        devices = () if options.n_gpu_layers == 0 else devices[:1] if options.split_mode == "none" else devices
        shares = options.shares(len(devices))
        if devices and options.split_mode != "none" and any(options.tensor_split[len(devices) :]):
            self.notes.append(f"-ts has {len(options.tensor_split)} shares, of which the first {len(devices)} are used")
        used = tuple(itertools.compress(devices, shares)) if shares else devices
        if options.split_mode != "tensor" or not used:
            return [(device,) for device in used], [share for share in shares if share]
        if reason := refusal(inputs.sizes.tensors, len(used)):
            raise RequestError(reason)
        if len(set(shares) - {0}) > 1:
            self.notes.append("a tensor split is always even, whatever -ts says; for unequal shares, use -sm layer")
        return [used], [1]

    def _override(
        self, rules: tuple[str, ...], sublayers: Mapping[TensorSpec, int], flag: str
    ) -> dict[int, DeviceGroup]:
        """A block goes by the first rule that matches any of its tensors."""
        found: dict[int, DeviceGroup] = {}
        for pattern, name in overrides(rules):
            blocks = [sublayer for tensor, sublayer in sublayers.items() if pattern.search(tensor.name)]
            group = (self._machine.named(name),)
            if not blocks and not (group == self._host and self._has_table and pattern.search(TABLE)):
                self.notes.append(f"{flag} {pattern.pattern}={name} matches no tensor")
            found = dict.fromkeys(blocks, group) | found
        return found

    def _place_drafter(self, file: DraftFile) -> DeviceGroup | None:
        """None is the usual place. A drafter is never cut, so what would move a part of it moves it all."""
        options = self._options
        moved = self._override(options.spec_draft_override_tensor, dict.fromkeys(file.tensors, EMBEDDING), "-otd")
        if file.config.experts and (options.spec_draft_cpu_moe or options.spec_draft_n_cpu_moe):
            moved = {EMBEDDING: self._host} | moved
        if moved:
            group = next(reversed(moved.values()))
            self.notes.append(f"a drafter is never cut, so all of it lies on {group[0].name}")
            return group
        if options.spec_draft_ngl == 0:
            return self._host
        layers = len(file.spec.layers)
        if self.chain and (options.spec_draft_ngl or layers) < layers:
            self.notes.append(f"a drafter is never cut, so -ngld {options.spec_draft_ngl} takes all {layers} layers")
        return self._named_for_drafter()

    def _named_for_drafter(self) -> DeviceGroup | None:
        named = tuple(dict.fromkeys(map(self._machine.named, self._options.spec_draft_device)))
        if joined := [group for group in self.chain if len(group) > 1 and set(group) == set(named)]:
            return joined[0]
        if len(named) > 1:
            self.notes.append(f"a drafter is never cut, so all of it lies on {named[0].name}")
        return named[:1] or None
