"""The planner's choices: where each part of a model lies, and how large the caches and batches are."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from jinfer.devices.devices import Device, DeviceGroup, Machine
from jinfer.models.config import Config
from jinfer.models.decoder import ModelCache
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.specs import ModelSpec
from jinfer.models.vision import Projector
from jinfer.ops.kv_cache import pages_for
from jinfer.options.drafts import DraftOptions
from jinfer.planner.device_map import DeviceMap
from jinfer.planner.sizes import Sizes
from jinfer.weights.header import Header

MIN_ENCODER_CACHE_BYTES = 128 << 20
# Rows of the batches that verify drafts. An accelerator has fewer, as it pays for padding and for each pass of four.
HOST_ROWS = (64,)
ACCELERATOR_ROWS = (16, 32)
MAX_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class PlanChoices:
    """The decisions in a `Plan`, and the shapes that follow from them. `footprint` computes their memory."""

    header: Header = field(repr=False, compare=False)
    sizes: Sizes = field(repr=False, compare=False)
    machine: Machine = field(repr=False)
    device_map: DeviceMap = field(repr=False)
    context: int  # The tokens that the KV cache holds.
    parallel: int  # The sequences that run at once.
    step_tokens: int  # The token budget of one batch.
    kv_types: tuple[str, str]
    snapshot_step: int
    unified: bool  # Whether one request may use the whole KV cache.
    snapshots: int = 0  # Of recurrent state, for the prefix cache.
    cache_ram_bytes: int = 0  # The host memory for swapped-out prompts.
    projector: Projector | None = field(default=None, repr=False, compare=False)
    offloads_projector: bool = field(default=True, repr=False)
    lag: int = 0  # So many decode steps are dispatched before the one ahead of them is read.
    drafts: DraftOptions = field(repr=False)
    drafters: tuple[DraftFile, ...] = ()  # Their weights, pages and states are counted with the model's.
    drafter_sizes: tuple[Sizes, ...] = field(default=(), repr=False, compare=False)
    drafter_groups: tuple[DeviceGroup, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)  # Where the plan departs from what was asked.

    @property
    def spec(self) -> ModelSpec:
        return cast(ModelSpec, self.sizes.spec)

    @property
    def config(self) -> Config:
        return self.sizes.config

    @property
    def device(self) -> Device:
        """The first of the devices that sample."""
        return self.device_map.head[0]

    @cached_property
    def groups(self) -> list[DeviceGroup]:
        """The device groups of the model and of its drafters."""
        return list(dict.fromkeys([*self.device_map.groups, *self.drafter_groups]))

    @property
    def projector_device(self) -> Device:
        """The device of the whole vision encoder: host 0's first one in use, unless --no-mmproj-offload is set."""
        if self.offloads_projector:
            for device in self.machine.devices:
                if device.process == 0 and any(device in group for group in self.groups):
                    return device
        return self.machine.host

    @property
    def encoded_rows(self) -> int:
        """The image embeddings that the encoder cache holds. Each sequence's step may reach into two tiles."""
        if not self.projector:
            return 0
        needed = self.parallel * (self.step_tokens + 2 * self.projector.most_tokens)
        return max(needed, MIN_ENCODER_CACHE_BYTES // (4 * self.config.width))

    @cached_property
    def pipeline_depth(self) -> int:
        """The prefill steps that are dispatched before the one ahead of them is read: one for each device group."""
        groups = [group for group in self.device_map.groups if group != (self.machine.host,)]
        return self.lag * max(1, len(groups))

    @property
    def speculates(self) -> bool:
        return self.drafts.uses_ngrams or bool(self.drafters)

    @property
    def verifying_rows(self) -> int:
        """The most rows of a batch that verifies drafts."""
        return min(self.decoding_rows[-1], self.step_tokens)

    @cached_property
    def decoding_rows(self) -> tuple[int, ...]:
        """The padded sizes of decode batches: a row for each sequence, and larger sizes with room for drafts."""
        if not self.speculates:
            return (self.parallel,)
        on_host = all(group[0].is_host for group in self.device_map.groups)
        sizes = list(HOST_ROWS if on_host else ACCELERATOR_ROWS)
        requested = self.parallel * (1 + (self.drafts.spec_draft_n_max or 0))
        if self.drafters and requested > sizes[-1]:
            sizes[-1] = min(requested, MAX_ROWS)
        clamped = {max(self.parallel, min(size, self.step_tokens)) for size in sizes}
        return tuple(sorted({self.parallel, *clamped}))

    @property
    def request_context(self) -> int:
        """The most tokens of one request, with its reply."""
        return self.context if self.unified else self.context // self.parallel

    @property
    def state_slots(self) -> int:
        """The slots for recurrent state: first those of the sequences, and then those of the snapshots."""
        return self.parallel + self.snapshots

    @property
    def pages(self) -> int:
        return pages_for(self.context)

    def cache_shapes(self, group: DeviceGroup) -> ModelCache:
        """Returns the cache shapes of the model's layers that lie on a group, for one of its devices."""
        cache = self.sizes.cache_shapes(len(group), self.pages, self.state_slots, self.kv_types)
        mixer_groups = self.device_map.sublayers[::2]
        kv = {layer: shapes for layer, shapes in cache.kv.items() if mixer_groups[layer] == group}
        states = {layer: shapes for layer, shapes in cache.states.items() if mixer_groups[layer] == group}
        return ModelCache(kv, states)

    def drafter_shapes(self, index: int) -> ModelCache:
        """Returns a drafter's cache shapes, for one device of its group."""
        count = len(self.drafter_groups[index])
        return self.drafter_sizes[index].cache_shapes(count, self.pages, self.state_slots, self.kv_types)
