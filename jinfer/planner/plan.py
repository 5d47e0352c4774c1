"""The plan: where everything lies and how large it is. It is made by `fitting`, before anything is allocated."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from jinfer.devices.devices import Device, DeviceGroup, Machine
from jinfer.models.config import TABLE, Config
from jinfer.models.decoder import ModelCache
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.specs import ModelSpec
from jinfer.models.vision import Projector
from jinfer.ops.kv_cache import pages_for
from jinfer.options.drafts import DraftOptions
from jinfer.planner import footprint
from jinfer.planner.device_map import DeviceMap
from jinfer.planner.footprint import DISPLACED, WEIGHTS, DeviceUsage
from jinfer.planner.sizes import Sizes
from jinfer.planner.working_memory import LOGIT_ROWS as LOGIT_ROWS
from jinfer.weights.header import Header

MIB = 1 << 20
ENOUGH_SNAPSHOTS = 8  # for one conversation, and a side request between its turns
LEAST_ENCODED_BYTES = 128 * MIB  # of the images that are kept after encoding
NO_DRAFTS = DraftOptions(spec_type=())
# Rows of the steps that verify. An accelerator pays for its padding and for each pass of four rows, so it has fewer.
HOST_ROWS, ACCELERATOR_ROWS, MOST_ROWS = (64,), (16, 32), 256


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. Each is the most that its part will take; on the CPU, memory becomes resident with use."""

    header: Header = field(repr=False, compare=False)
    sizes: Sizes = field(repr=False, compare=False)
    machine: Machine = field(repr=False)
    device_map: DeviceMap = field(repr=False)
    context: int
    parallel: int
    step_tokens: int
    kv_types: tuple[str, str]
    snapshot_step: int
    unified: bool
    snapshots: int = 0
    cache_ram_bytes: int = 0
    projector: Projector | None = field(default=None, repr=False, compare=False)
    offloads_projector: bool = field(default=True, repr=False)
    lag: int = 0  # steps that are dispatched before the one ahead of them is read
    drafts: DraftOptions = field(default=NO_DRAFTS, repr=False)
    drafters: tuple[DraftFile, ...] = ()  # their weights, pages and states are counted with the model's
    drafter_sizes: tuple[Sizes, ...] = field(default=(), repr=False, compare=False)
    drafter_groups: tuple[DeviceGroup, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)  # where it departs from what was asked

    @property
    def spec(self) -> ModelSpec:
        return cast(ModelSpec, self.sizes.spec)

    @property
    def config(self) -> Config:
        return self.sizes.config

    @property
    def device(self) -> Device:
        """The first of those that sample."""
        return self.device_map.head[0]

    @cached_property
    def groups(self) -> list[DeviceGroup]:
        return list(dict.fromkeys([*self.device_map.groups, *self.drafter_groups]))

    @property
    def projector_device(self) -> Device:
        """The first in use, unless that is another host's. The projector is never cut."""
        used = (device for device in self.machine.devices if device in self.footprints and not device.process)
        return next(used, self.machine.host) if self.offloads_projector else self.machine.host

    @property
    def encoded_rows(self) -> int:
        """Those of images that the host keeps. Each sequence's step may begin in one view and end in another."""
        if not self.projector:
            return 0
        needed = self.parallel * (self.step_tokens + 2 * self.projector.most_tokens)
        return max(needed, LEAST_ENCODED_BYTES // (4 * self.config.width))

    @cached_property
    def pipeline_depth(self) -> int:
        """Steps of a prefill that are dispatched before the one ahead of them is read: one for each group."""
        return self.lag * max(1, sum(group != (self.machine.host,) for group in self.device_map.groups))

    @property
    def speculates(self) -> bool:
        return self.drafts.looks_up or bool(self.drafters)

    @property
    def verifying_rows(self) -> int:
        return min(self.decoding_rows[-1], self.step_tokens)

    @cached_property
    def decoding_rows(self) -> tuple[int, ...]:
        """The sizes of steps without a prefill: a row for each sequence, and larger ones with room for drafts."""
        on_host = all(group[0].is_host for group in self.device_map.groups)
        sizes: tuple[int, ...] = (HOST_ROWS if on_host else ACCELERATOR_ROWS) if self.speculates else ()
        if self.drafters and (fixed := self.parallel * (1 + (self.drafts.spec_draft_n_max or 0))) > sizes[-1]:
            sizes = *sizes[:-1], min(fixed, MOST_ROWS)
        return tuple(sorted({self.parallel, *(max(self.parallel, min(size, self.step_tokens)) for size in sizes)}))

    @property
    def request_context(self) -> int:
        """The most tokens of one request, with its reply."""
        return self.context if self.unified else self.context // self.parallel

    @property
    def state_slots(self) -> int:
        """Those of the sequences, then the snapshots."""
        return self.parallel + self.snapshots

    @property
    def pages(self) -> int:
        return pages_for(self.context)

    def cache_shapes(self, group: DeviceGroup) -> ModelCache:
        """Of the model's layers that lie on this group, for one of its devices."""
        cache = self.sizes.cache_shapes(len(group), self.pages, self.state_slots, self.kv_types)
        own = {layer for layer, mixer in enumerate(self.device_map.sublayers[::2]) if mixer == group}
        return ModelCache(*({i: x for i, x in part.items() if i in own} for part in (cache.kv, cache.states)))

    def drafter_shapes(self, index: int) -> ModelCache:
        """For one device of the drafter's group."""
        count = len(self.drafter_groups[index])
        return self.drafter_sizes[index].cache_shapes(count, self.pages, self.state_slots, self.kv_types)

    @cached_property
    def footprints(self) -> dict[Device, DeviceUsage]:
        return footprint.footprints(self)

    @cached_property
    def usage(self) -> dict[Device, dict[str, int]]:
        """The bytes of each part on each device."""
        return footprint.usage(self)

    @property
    def weight_bytes(self) -> int:
        return sum(held.weights for held in self.footprints.values())

    @property
    def table_bytes(self) -> int:
        """Of a table of n-grams. It is read from the file by rows, so it is in no other figure."""
        return self.header.tensors[TABLE].nbytes if self.config.ngrams and TABLE in self.header.tensors else 0

    @property
    def page_bytes(self) -> int:
        return sum(held.page for held in self.footprints.values())

    @property
    def state_bytes(self) -> int:
        return sum(held.state for held in self.footprints.values())

    @property
    def parts(self) -> dict[str, int]:
        """All but the weights, over all devices. Displaced prompts count only where the model shares their memory."""
        total: Counter[str] = Counter()
        for parts in self.usage.values():
            total.update(parts)
        total[DISPLACED] *= any(device.is_host for device in self.footprints)
        return {name: size for name, size in total.items() if name != WEIGHTS}

    @cached_property
    def memories(self) -> dict[Device, list[Device]]:
        """The devices that draw on each one's free memory. A process's virtual devices share its RAM."""
        ram, found = {self.machine.host.process: self.machine.host}, dict[Device, list[Device]]()
        for device in self.usage:
            found.setdefault(ram.setdefault(device.process, device) if device.is_host else device, []).append(device)
        return found

    def total(self, memory: Device) -> int:
        return sum(sum(self.usage[device].values()) for device in self.memories[memory])

    @property
    def weights_fit(self) -> bool:
        """If not, the system reads those on the host from the file as they are needed."""
        return all(self.total(memory) <= memory.free_bytes for memory in self.memories)

    @property
    def warnings(self) -> list[str]:
        """What will be slower than the user may expect, or other than they asked."""
        found = [*self.notes]
        if not self.weights_fit:
            found.append("the weights do not all fit, so they are read from the file as needed")
        kept = self.snapshots and self.snapshots + self.cache_ram_bytes // self.state_bytes
        if self.state_bytes and kept < ENOUGH_SNAPSHOTS:
            found.append(
                f"there is room for only {kept} snapshots of recurrent state, so prompts may be computed again; "
                "lower -c, set -ctk and -ctv to q8_0, or raise --checkpoint-ram"
            )
        return found
