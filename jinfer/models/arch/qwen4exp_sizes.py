"""What the header of Qwen3.8-Flash-Next adds to the sizes of a hybrid mixture of experts."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from jinfer.models.config import Config, HyperSizes, IndexerSizes, NgramSizes, read_size
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.weights.header import Header

log = logging.getLogger(__name__)

USUAL_GROUP = 4  # the compress ratio of the published models
MAX_STREAMS, MAX_ORDER, MAX_TAPS, MAX_TABLE_ROWS = 64, 16, 64, 2**31 - 1


def extend(header: Header, config: Config) -> Config:
    count = read_size(header, "hyper_connection.count", most=MAX_STREAMS)
    streams = HyperSizes(count, read_size(header, "hyper_connection.low_rank"))
    return replace(config, streams=streams, indexer=_indexer(header, config), ngrams=_ngrams(header, config))


def _indexer(header: Header, config: Config) -> IndexerSizes | None:
    blocks = config.layers + config.draft_blocks
    ratios = _integers(header, "attention.compress_ratios", [0] * blocks)
    if len(ratios) < config.layers:
        raise header.error(f"attention.compress_ratios names {len(ratios)} of {config.layers} layers")
    recurrent = [*config.recurrent, *[False] * config.draft_blocks]
    groups = tuple(0 if unused else ratio for unused, ratio in zip(recurrent, [*ratios, *[0] * blocks], strict=False))
    if not any(groups[: config.layers]):
        groups = _recovered(header, config, groups)
    if not any(groups):
        return None
    for group in set(groups) - {0}:
        if group < 0 or PAGE_TOKENS % group:
            raise header.error(f"sparse attention in groups of {group} tokens is not supported; they must divide 32")
    heads, head_size = (read_size(header, f"attention.indexer.{key}") for key in ("head_count", "key_length"))
    return IndexerSizes(heads, head_size, read_size(header, "attention.indexer.top_k", least=max(groups)), groups)


def _recovered(header: Header, config: Config, groups: tuple[int, ...]) -> tuple[int, ...]:
    """Gives each block that has an indexer its ratio back, if the model's own layers have any.

    llama.cpp's converter writes 0 for every layer whose type is not called full_attention, and transformers 5.27 has
    renamed that type.
    """
    indexed = [f"blk.{block}.indexer.k_norm.weight" in header.tensors for block in range(len(groups))]
    if not any(indexed[: config.layers]):
        return groups
    ratio = max(groups) or USUAL_GROUP  # the converter does get that of an MTP block right
    _report_recovery(header.path, ratio)
    return tuple(ratio if has_indexer else 0 for has_indexer in indexed)


@functools.cache
def _report_recovery(path: Path, ratio: int) -> None:
    """Logs it once, although a start reads the sizes many times."""
    log.warning("%s: its layers have indexers, but attention.compress_ratios is 0 for all; using %d", path, ratio)


def _ngrams(header: Header, config: Config) -> NgramSizes | None:
    if not (layers := _integers(header, "ple.layers", [])):
        return None
    if len(layers) > 1 or layers[0] not in range(config.layers) or not config.recurrent[layers[0]]:
        raise header.error(f"ple.layers is {list(layers)!r:.60}, but n-grams are supported only in one delta-net layer")
    size = functools.partial(read_size, header)
    order = size("ple.ngram_size", least=2, most=MAX_ORDER)
    heads = (order - 1) * size("ple.heads_per_ngram")
    lists = []
    for key, length, least, most in [
        ("ple.layer_multipliers", order, 0, (2**63 - 1) // max(1, config.vocab_size)),
        ("ple.head_vocab_sizes", heads, 1, MAX_TABLE_ROWS),
        ("ple.head_offsets", heads, 0, MAX_TABLE_ROWS),
    ]:
        lists.append(values := _integers(header, key))
        if len(values) != length or not all(least <= value <= most for value in values):
            raise header.error(f"{key} should be {length} numbers from {least} to {most:,}")
    multipliers, moduli, offsets = lists
    return NgramSizes(
        layer=layers[0],
        multipliers=multipliers,
        moduli=moduli,
        offsets=offsets,
        head_size=size("embedding_length_per_layer_input"),
        taps=size("ple.conv_kernel", least=2, most=MAX_TAPS),
        boundary=size("ple.eos_token_id", least=0, most=config.vocab_size - 1),
    )


def _integers(header: Header, key: str, default: list[int] | None = None) -> tuple[int, ...]:
    key = f"{header.get('general.architecture', str)}.{key}"
    values = header.get(key, np.ndarray, None if default is None else np.array(default, int))
    if values.size and values.dtype.kind not in "iu":
        raise header.error(f"{key!r} should hold whole numbers, not {values.dtype}")
    return tuple(values.tolist())
