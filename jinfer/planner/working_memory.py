"""An upper estimate of the memory that steps work in: what programs make, and what waits between them."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from jinfer.devices.devices import Device
from jinfer.models.config import Config
from jinfer.models.draft.drafters import MTP
from jinfer.ops import indexer
from jinfer.planner.device_map import EMBEDDING

if TYPE_CHECKING:
    from jinfer.planner.plan import Plan

LOGIT_ROWS = 64  # the most that are computed at once for scoring
_MIXER, _FEED_FORWARD = _KINDS = 0, 1


def working_bytes(plan: "Plan", device: Device, blocks: Mapping[int, list[int]]) -> int:
    """`blocks` are those of the model on this device, by the size of their group."""
    drafters = [index for index, group in enumerate(plan.drafter_groups) if device in group]
    programs = [(plan.drafter_sizes[i].local(len(plan.drafter_groups[i])), {*_KINDS}) for i in drafters]
    total, last = 0, len(plan.device_map.sublayers)
    for count, own in blocks.items():
        config, in_layers = plan.sizes.local(count), [block for block in own if EMBEDDING < block < last]
        programs.append((config, {block % 2 for block in in_layers}))
        total += saved_bytes(plan, config) * sum(config.recurrent[b // 2] for b in in_layers if b % 2 == _MIXER)
        if config.ngrams and 2 * config.ngrams.layer in own:
            total += 4 * _saved_rows(plan) * config.residual_width
        total += _between_stages(plan, device, own)
    total += max(_program_bytes(plan, device, *program) for program in programs)
    total += sum(_drafting_bytes(plan, index) for index in drafters)
    return total + (_sampling_bytes(plan) if device in plan.device_map.head else 0)


def hidden_bytes(plan: "Plan") -> int:
    """Of a full step's residuals."""
    return 4 * plan.step_tokens * plan.config.residual_width


def saved_bytes(plan: "Plan", c: Config) -> int:
    """What verifying keeps of one delta net's inputs."""
    return 4 * _saved_rows(plan) * (c.delta.channels + 2 * c.delta.value_heads) if c.delta else 0


def _saved_rows(plan: "Plan") -> int:
    return (1 + plan.lag) * plan.decoding_rows[-1] * plan.speculates


def _program_bytes(plan: "Plan", device: Device, c: Config, kinds: Collection[int]) -> int:
    """The activations and the kernels' scratch memory of a program with these kinds of block."""
    dense = [4 * c.heads * c.head_size * (_MIXER in kinds), 2 * c.ffn_width * (_FEED_FORWARD in kinds)]
    widths = [*dense, 3 * c.delta.channels if c.delta and _MIXER in kinds else 0]
    if c.experts and _FEED_FORWARD in kinds:
        widths.append(c.experts.used * 2 * (c.width + c.experts.width) + c.experts.count)
    # The native kernels fuse what XLA and the GPU's kernels hold in two forms.
    floats = plan.step_tokens * (4 * c.width + 2 * max(widths)) // (1 + device.is_host)
    if c.streams:  # in, out, normalised and their gates; n-grams have two others in place of the last two
        floats += plan.step_tokens * 4 * c.residual_width
    total = 4 * floats
    if _MIXER in kinds:
        total += device.backend.attention_bytes(plan.decoding_rows[-1], c.head_size) + _indexing_bytes(plan, device, c)
    return total


def _indexing_bytes(plan: "Plan", device: Device, c: Config) -> int:
    if not (i := c.indexer):
        return 0
    sizes = plan.step_tokens, plan.context, i.heads, i.head_size, i.budget
    return max(indexer.working_bytes(*sizes, group, device.is_host) for group in set(i.groups) - {0})


def _between_stages(plan: "Plan", device: Device, blocks: list[int]) -> int:
    """Each stage's result, and an input, a result and the drafters' taps for each step under way."""
    own, ngrams = set(blocks), None if device.is_host else plan.config.ngrams  # whose layer ends a GPU's stage
    if len(plan.groups) == 1 and not ngrams:
        return 0
    stages = sum(block - 1 not in own for block in blocks) + bool(ngrams and 2 * ngrams.layer in own)
    taps = sum(2 * tap - 1 in own for file in plan.drafters for tap in file.taps)
    return hidden_bytes(plan) * (stages + (2 + taps) * (1 + plan.pipeline_depth))


def _drafting_bytes(plan: "Plan", index: int) -> int:
    """A drafter's taps, joined and apart, its overlays, and its logits: of a block, or of one token a sequence."""
    rows = plan.parallel + (plan.decoding_rows[-1] if plan.drafters[index].longest else 0)
    logits = 4 * rows * plan.config.vocab_size
    overlays = 2 * 4 * plan.step_tokens * plan.config.width * bool(plan.projector and plan.drafters[index].kind == MTP)
    return 3 * len(plan.drafters[index].taps) * hidden_bytes(plan) + overlays + logits


def _sampling_bytes(plan: "Plan") -> int:
    """The logits, and the sampler's state. A tensor split also has its part of the logits, and all parts unjoined."""
    rows = max(LOGIT_ROWS, (1 + plan.lag) * plan.decoding_rows[-1]) + 5 * plan.parallel
    if (count := len(plan.device_map.head)) > 1:
        rows += max(LOGIT_ROWS, plan.decoding_rows[-1]) * (count + 1) // count
    return 4 * (rows * plan.config.vocab_size + 4 * plan.parallel * plan.context)
