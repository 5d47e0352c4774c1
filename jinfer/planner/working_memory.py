"""Estimates from above the working memory of steps: activations, scratch memory, and what waits between programs."""

from collections.abc import Collection, Mapping

from jinfer.devices.devices import Device
from jinfer.models.config import Config
from jinfer.models.draft.drafters import MTP, DraftFile
from jinfer.ops import indexer
from jinfer.planner.choices import PlanChoices
from jinfer.planner.device_map import EMBEDDING

LOGIT_ROWS = 64  # The most rows of logits that are computed at once for scoring.
# The two kinds of sublayer, as the remainder of a sublayer's number by 2.
_MIXER = 0
_FEED_FORWARD = 1


def working_bytes(plan: PlanChoices, device: Device, sublayers: Mapping[int, list[int]]) -> int:
    """Returns a device's working memory. `sublayers` are the model's on this device, by the size of their group."""
    total = 0
    programs = []  # Programs run one at a time, so only the largest counts.
    for group_size, held in sublayers.items():
        config = plan.sizes.local(group_size)
        in_layers = [sublayer for sublayer in held if EMBEDDING < sublayer < len(plan.device_map.sublayers)]
        programs.append(_program_bytes(plan, device, config, kinds={sublayer % 2 for sublayer in in_layers}))
        mixer_layers = [sublayer // 2 for sublayer in in_layers if sublayer % 2 == _MIXER]
        total += rollback_bytes(plan, config) * sum(config.recurrent[layer] for layer in mixer_layers)
        if config.ngrams and config.ngrams.layer in mixer_layers:
            total += 4 * _rollback_rows(plan) * config.residual_width
        total += _between_stages(plan, device, set(held))
    for file, sizes, group in zip(plan.drafters, plan.drafter_sizes, plan.drafter_groups, strict=True):
        if device in group:
            programs.append(_program_bytes(plan, device, sizes.local(len(group)), kinds={_MIXER, _FEED_FORWARD}))
            total += _drafter_bytes(plan, file)
    if device in plan.device_map.head:
        total += _sampling_bytes(plan)
    return total + max(programs)


def hidden_bytes(plan: PlanChoices) -> int:
    """Returns the size of a full batch's hidden states."""
    return 4 * plan.step_tokens * plan.config.residual_width


def image_embedding_bytes(plan: PlanChoices) -> int:
    """Returns the size of a full batch's image embeddings."""
    return 4 * plan.step_tokens * plan.config.width


def rollback_bytes(plan: PlanChoices, config: Config) -> int:
    """Returns the size of the inputs that one delta net keeps until the drafts among them are verified."""
    if not config.delta:
        return 0
    return 4 * _rollback_rows(plan) * (config.delta.channels + 2 * config.delta.value_heads)


def _rollback_rows(plan: PlanChoices) -> int:
    return (1 + plan.lag) * plan.decoding_rows[-1] if plan.speculates else 0


def _program_bytes(plan: PlanChoices, device: Device, config: Config, kinds: Collection[int]) -> int:
    """Returns the size of the activations and the kernels' scratch memory of a program with these kinds of sublayer."""
    widths = [0]
    scratch = 0
    if _MIXER in kinds:
        widths.append(4 * config.heads * config.head_size)
        if config.delta:
            widths.append(3 * config.delta.channels)
        scratch += device.backend.attention_bytes(plan.decoding_rows[-1], plan.step_tokens, config.head_size)
        scratch += _indexer_bytes(plan, device, config)
    if _FEED_FORWARD in kinds:
        widths.append(2 * config.ffn_width)
        if config.experts:
            widths.append(config.experts.used * 2 * (config.width + config.experts.width) + config.experts.count)
    floats = plan.step_tokens * (4 * config.width + 2 * max(widths))
    if device.is_host:  # The CPU kernels fuse what XLA and the GPU kernels hold in two forms.
        floats //= 2
    if config.streams:
        # Hyper-connections hold an input, an output, a normalised copy and gates. N-grams replace the last two.
        floats += plan.step_tokens * 4 * config.residual_width
    return 4 * floats + scratch


def _indexer_bytes(plan: PlanChoices, device: Device, config: Config) -> int:
    if not config.indexer:
        return 0
    sizes = plan.step_tokens, plan.context, config.indexer.heads, config.indexer.head_size, config.indexer.budget
    return max(indexer.working_bytes(*sizes, group, device.is_host) for group in set(config.indexer.groups) - {0})


def _between_stages(plan: PlanChoices, device: Device, sublayers: set[int]) -> int:
    """Returns the size of the hidden states that wait between pipeline stages.

    Those are each stage's result, and for each step in flight an input, a result and the layers that drafters tap.
    """
    ngrams = None if device.is_host else plan.config.ngrams  # On a GPU, a stage ends at the n-gram layer.
    if len(plan.groups) == 1 and not ngrams:
        return 0
    stages = sum(sublayer - 1 not in sublayers for sublayer in sublayers)
    if ngrams and 2 * ngrams.layer in sublayers:
        stages += 1
    taps = sum(2 * tap - 1 in sublayers for file in plan.drafters for tap in file.taps)
    return hidden_bytes(plan) * (stages + (2 + taps) * (1 + plan.pipeline_depth))


def _drafter_bytes(plan: PlanChoices, file: DraftFile) -> int:
    """Returns the size of a drafter's tapped hidden states, both joined and apart, its logits and its images."""
    rows = plan.parallel
    if file.longest:  # It drafts a whole block at once.
        rows += plan.decoding_rows[-1]
    total = 3 * len(file.taps) * hidden_bytes(plan) + 4 * rows * plan.config.vocab_size
    if plan.projector and file.kind == MTP:
        total += 2 * image_embedding_bytes(plan)
    return total


def _sampling_bytes(plan: PlanChoices) -> int:
    """Returns the size of the logits and the sampler's state."""
    rows = max(LOGIT_ROWS, (1 + plan.lag) * plan.decoding_rows[-1]) + 5 * plan.parallel
    shards = len(plan.device_map.head)
    if shards > 1:  # A tensor-parallel device also has its own shard of the logits, and all shards before they join.
        rows += max(LOGIT_ROWS, plan.decoding_rows[-1]) * (shards + 1) // shards
    return 4 * (rows * plan.config.vocab_size + 4 * plan.parallel * plan.context)
