"""The memory plan: a pure function of the header, the device and the options, made before anything is allocated."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax

from jinfer.errors import RequestError
from jinfer.models.architectures import config_of
from jinfer.models.config import Config, is_matrix, trunk_tensors
from jinfer.models.decoder import Cache, cache_shapes
from jinfer.models.drafters import DraftFile
from jinfer.ops.gpu.catalogue import exists, matmul
from jinfer.ops.pool import pages_for
from jinfer.options.declare import MAX_CONTEXT
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.placement.devices import Device
from jinfer.placement.layout import Group, Layout
from jinfer.weights.header import Header, Tensor

MIB = 1 << 20
ENOUGH_SNAPSHOTS = 8  # for one conversation, and a side request between its turns
LOGIT_ROWS = 64  # the most that are computed at once for scoring
NO_DRAFTS = DraftOptions(spec_type=())
# Rows of the steps that verify. An accelerator pays for its padding and for each pass of four rows, so it has fewer.
HOST_ROWS, ACCELERATOR_ROWS, MOST_ROWS = (64,), (16, 32), 256
DEFAULT_MARGIN, DEFAULT_CACHE_RAM, DEFAULT_CHECKPOINT_RAM = 1024 * MIB, 8192 * MIB, 1024 * MIB


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. Each is the most that its part will take; on the CPU, memory becomes resident with use."""

    header: Header = field(repr=False, compare=False)
    config: Config = field(repr=False)
    device: Device
    context: int
    parallel: int
    step_tokens: int
    kv_types: tuple[str, str]
    snapshots: int
    snapshot_step: int
    weight_bytes: int
    page_bytes: int
    state_bytes: int
    cache_ram_bytes: int
    unified: bool
    lag: int  # steps that are dispatched before the one ahead of them is read
    drafts: DraftOptions = field(default=NO_DRAFTS, repr=False)
    drafters: tuple[DraftFile, ...] = ()  # their weights, pages and states are counted with the model's

    @property
    def speculates(self) -> bool:
        return self.drafts.looks_up or bool(self.drafters)

    @property
    def verifying_rows(self) -> int:
        return min(self.decoding_rows[-1], self.step_tokens)

    @cached_property
    def decoding_rows(self) -> tuple[int, ...]:
        """The sizes of steps without a prefill: a row for each sequence, and larger ones with room for drafts."""
        sizes: tuple[int, ...] = (HOST_ROWS if self.device.is_host else ACCELERATOR_ROWS) if self.speculates else ()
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

    @property
    def parts(self) -> dict[str, int]:
        """All but the weights that the device holds."""
        return {
            "keys and values": self.pages * self.page_bytes,
            "recurrent state": self.parallel * self.state_bytes,
            "snapshots": (self.snapshots + bool(self.snapshots)) * self.state_bytes,  # and one on the move
            "working memory": _working_bytes(self),
            "displaced prompts": self.cache_ram_bytes if self.device.is_host else 0,
        }

    @property
    def weights_fit(self) -> bool:
        """If not, the system reads them from the file as they are needed."""
        return self.weight_bytes + sum(self.parts.values()) <= self.device.free_bytes

    @property
    def warnings(self) -> list[str]:
        """What will be slower than the user may expect."""
        found = [] if self.weights_fit else ["the weights do not all fit, so they are read from the file as needed"]
        kept = self.snapshots and self.snapshots + self.cache_ram_bytes // self.state_bytes
        if self.state_bytes and kept < ENOUGH_SNAPSHOTS:
            found.append(
                f"there is room for only {kept} snapshots of recurrent state, so prompts may be computed again; "
                "lower -c, set -ctk and -ctv to q8_0, or raise --checkpoint-ram"
            )
        return found

    @property
    def layout(self) -> Layout:
        return Layout.on((self.device,), self.config.layers)

    @property
    def drafter_groups(self) -> tuple[Group, ...]:
        return ((self.device,),) * len(self.drafters)

    @property
    def pipeline_depth(self) -> int:
        """Steps of a prefill that are dispatched before the one ahead of them is read."""
        return self.lag

    def cache_shapes(self, group: Group) -> Cache:
        """Of the model's layers that lie on this group, for one of its devices."""
        return cache_shapes(self.config, self.pages, self.state_slots, self.kv_types)

    def drafter_shapes(self, index: int) -> Cache:
        """For one device of the drafter's group."""
        return self.drafters[index].cache_shapes(self.pages, self.state_slots, self.kv_types)


def make_plan(
    header: Header,
    device: Device,
    options: EngineOptions,
    drafts: DraftOptions = NO_DRAFTS,
    drafters: Sequence[DraftFile] = (),
) -> Plan:
    """What the user left unset shrinks to fit. What the user set is kept, or refused with the shortfall."""
    config, types = config_of(header), (options.cache_type_k, options.cache_type_v)
    ones = [cache_shapes(config, 1, 1, types), *(file.cache_shapes(1, 1, types) for file in drafters)]
    tensors = [*trunk_tensors(header, config), *(tensor for file in drafters for tensor in file.tensors)]
    trained = min(config.context_length, MAX_CONTEXT)
    plan = Plan(
        header=header,
        config=config,
        device=device,
        context=min(trained, options.fit_ctx) if options.ctx_size is None else options.ctx_size or trained,
        parallel=options.parallel,
        step_tokens=min(options.ubatch_size, options.batch_size or options.ubatch_size),
        kv_types=types,
        snapshots=0,
        snapshot_step=options.checkpoint_min_step,
        weight_bytes=sum(_held_bytes(tensor, device) for tensor in tensors),
        page_bytes=_bytes([one.pools for one in ones]),
        state_bytes=_bytes([one.states for one in ones]),
        cache_ram_bytes=max(0, options.cache_ram or 0) * MIB,
        unified=options.kv_unified,
        lag=int(not device.is_host),
        drafts=drafts,
        drafters=tuple(drafters),
    )

    margin = min(DEFAULT_MARGIN, device.free_bytes // 4) if options.fit_target is None else options.fit_target * MIB
    room = device.free_bytes - margin - plan.weight_bytes
    if device.is_host and room < _need(replace(plan, context=min(plan.context, options.fit_ctx), cache_ram_bytes=0)):
        room = (device.free_bytes - margin) // 2  # the weights stay in the file, and the other half caches them
    if plan.state_bytes:
        # On the host, a context that shrinks to fit leaves no room for displaced snapshots, so more are kept in place.
        spare = min(DEFAULT_CHECKPOINT_RAM * (1 + device.is_host), max(0, room - _need(plan)) // 2)
        budget = spare if options.checkpoint_ram is None else options.checkpoint_ram * MIB
        plan = replace(plan, snapshots=min(options.ctx_checkpoints, budget // plan.state_bytes))
    if (shortfall := _need(plan) - room) > 0:
        raise RequestError(
            f"a context of {plan.context:,} tokens does not fit on {device.name}: "
            f"{math.ceil(shortfall / MIB):,} MiB are lacking, with {device.free_bytes // MIB:,} MiB free; "
            "lower -c, -np, -ub, --cache-ram or --fit-target, or set -ctk and -ctv to q8_0"
            + (", or --spec-type to none" if drafters else "")
        )

    if options.ctx_size is None:
        lengths = range(plan.context, trained + 1)
        fitting = bisect.bisect_right(lengths, room, key=lambda length: _need(replace(plan, context=length)))
        plan = replace(plan, context=lengths[fitting - 1])
    if options.cache_ram in (None, -1):
        left = room - _need(plan) if device.is_host else max(0, device.free_host_bytes - margin)
        plan = replace(plan, cache_ram_bytes=left if options.cache_ram else min(left, DEFAULT_CACHE_RAM))
    return plan


def _held_bytes(tensor: Tensor, device: Device) -> int:
    if device.target and is_matrix(tensor.name) and exists(matmul(tensor.format), device.target):
        from pallas_kernels.tiling import tiled_shape

        return math.prod(tiled_shape(tensor.format.name, math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    return tensor.nbytes


def _need(plan: Plan) -> int:
    return sum(plan.parts.values())


def _bytes(shapes: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _working_bytes(plan: Plan) -> int:
    """An upper estimate of a step's activations, the kernels' scratch memory, the logits and the sampler's state."""
    c, rows, steps = plan.config, plan.decoding_rows[-1], 1 + plan.lag
    widths = [2 * c.ffn_width, 4 * c.heads * c.head_size]
    widths += [3 * c.delta.channels] if c.delta else []
    widths += [c.experts.used * 2 * (c.width + c.experts.width) + c.experts.count] if c.experts else []
    activations = plan.step_tokens * (4 * c.width + 2 * max(widths))
    sampling = (max(LOGIT_ROWS, steps * rows) + 5 * plan.parallel) * c.vocab_size + 4 * plan.parallel * plan.context
    # What verifying saves of the delta nets' inputs; then drafters' taps, joined and apart, and their logits.
    drafting = steps * rows * sum(c.recurrent) * (c.delta.channels + 2 * c.delta.value_heads) if c.delta else 0
    drafting += sum(3 * len(file.taps) * plan.step_tokens * c.width + rows * c.vocab_size for file in plan.drafters)
    scratch = 0
    if target := plan.device.target:  # attention's parts, and without tensor cores one matrix in F16
        scratch = rows * target.attention_warps * 8 * (c.head_size + 2)
        scratch += 0 if target.tensor_cores else c.width * max(widths[:2]) // 2
    return 4 * (activations + sampling + drafting * plan.speculates + scratch)
