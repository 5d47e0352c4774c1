"""Qwen3.8-Flash-Next: Qwen3.5's mixture of experts with hyper-connections, sparse attention and n-gram embeddings."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from jinfer.models.arch.qwen35 import read_hybrid_config
from jinfer.models.config import Config, HyperSizes, IndexerSizes, NgramSizes, read_size
from jinfer.models.layers.attention import AttentionSpec
from jinfer.models.layers.base import MixerSpec
from jinfer.models.layers.delta_net import DeltaNetSpec
from jinfer.models.layers.hyper_connections import HyperHeadSpec, HyperMixerSpec, HyperMoESpec
from jinfer.models.layers.moe import MoESpec
from jinfer.models.layers.ngrams import NgramSpec
from jinfer.models.layers.rope import read_rope
from jinfer.models.layers.sparse_attention import SparseAttentionSpec
from jinfer.models.specs import LayerSpec, ModelSpec
from jinfer.ops.kv_cache import PAGE_TOKENS
from jinfer.weights.header import Header

log = logging.getLogger(__name__)

USUAL_GROUP = 4  # the compress ratio of the published models
MAX_STREAMS = 64
MAX_ORDER = 16
MAX_TAPS = 64
MAX_TABLE_ROWS = 2**31 - 1


def read_spec(header: Header) -> ModelSpec:
    config = read_hybrid_config(header, has_experts=True)
    streams = HyperSizes(
        count=read_size(header, "hyper_connection.count", most=MAX_STREAMS),
        rank=read_size(header, "hyper_connection.low_rank"),
    )
    indexer = _read_indexer(header, config)
    config = replace(config, streams=streams, indexer=indexer, ngrams=_read_ngrams(header, config))
    assert config.delta and config.experts
    attention = AttentionSpec.of(config, read_rope(header, config), qk_norm=True, gated=True, norm=None)
    feed_forward = HyperMoESpec(streams, MoESpec(config.experts, shared_width=config.ffn_width, norm=None))
    blocks = []
    unused_indexers = []
    for block, recurrent in enumerate(_recurrent_blocks(config)):
        mixer: MixerSpec = attention
        if recurrent:
            mixer = DeltaNetSpec(config.delta, sigmoid_gate=True, norm=None)
        elif indexer and indexer.groups[block]:
            mixer = SparseAttentionSpec(
                attention, indexer.heads, indexer.head_size, group_size=indexer.groups[block], budget=indexer.budget
            )
        else:  # a block with dense attention may still have an indexer
            unused_indexers.append(f"blk.{block}.indexer.")
        mixer = HyperMixerSpec(streams, mixer)
        if config.ngrams and block == config.ngrams.layer:
            mixer = NgramSpec(config.ngrams, config.residual_width, mixer)
        blocks.append(LayerSpec(mixer, feed_forward))
    return ModelSpec(
        header,
        config,
        layers=tuple(blocks[: config.layers]),
        head=HyperHeadSpec(streams),
        mtp_layer=blocks[config.layers] if config.draft_blocks else None,
        ignored=tuple(unused_indexers),
    )


def _recurrent_blocks(config: Config) -> list[bool]:
    """Says of each layer, and then of each MTP block, whether it is a delta net."""
    return list(config.recurrent) + [False] * config.draft_blocks


def _read_indexer(header: Header, config: Config) -> IndexerSizes | None:
    recurrent = _recurrent_blocks(config)
    ratios = _read_integers(header, "attention.compress_ratios", [0] * len(recurrent))
    if len(ratios) < config.layers:
        raise header.error(f"attention.compress_ratios names {len(ratios)} of {config.layers} layers")
    ratios += (0,) * config.draft_blocks
    groups = tuple(0 if is_delta_net else ratio for is_delta_net, ratio in zip(recurrent, ratios, strict=False))
    if not any(groups[: config.layers]):
        groups = _recover_ratios(header, config, groups)
    if not any(groups):
        return None
    for group in set(groups) - {0}:
        if group < 0 or PAGE_TOKENS % group:
            raise header.error(f"sparse attention in groups of {group} tokens is not supported; they must divide 32")
    return IndexerSizes(
        heads=read_size(header, "attention.indexer.head_count"),
        head_size=read_size(header, "attention.indexer.key_length"),
        budget=read_size(header, "attention.indexer.top_k", least=max(groups)),
        groups=groups,
    )


def _recover_ratios(header: Header, config: Config, groups: tuple[int, ...]) -> tuple[int, ...]:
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
    """Logs the recovery once, although a start reads the header many times."""
    log.warning("%s: its layers have indexers, but attention.compress_ratios is 0 for all; using %d", path, ratio)


def _read_ngrams(header: Header, config: Config) -> NgramSizes | None:
    layers = _read_integers(header, "ple.layers", [])
    if not layers:
        return None
    if len(layers) > 1 or layers[0] not in range(config.layers) or not config.recurrent[layers[0]]:
        raise header.error(f"ple.layers is {list(layers)!r:.60}, but n-grams are supported only in one delta-net layer")

    def read_list(key: str, length: int, least: int, most: int) -> tuple[int, ...]:
        values = _read_integers(header, key)
        if len(values) != length or not all(least <= value <= most for value in values):
            raise header.error(f"{key} should be {length} numbers from {least} to {most:,}")
        return values

    order = read_size(header, "ple.ngram_size", least=2, most=MAX_ORDER)
    heads = (order - 1) * read_size(header, "ple.heads_per_ngram")
    return NgramSizes(
        layer=layers[0],
        multipliers=read_list("ple.layer_multipliers", order, least=0, most=(2**63 - 1) // max(1, config.vocab_size)),
        moduli=read_list("ple.head_vocab_sizes", heads, least=1, most=MAX_TABLE_ROWS),
        offsets=read_list("ple.head_offsets", heads, least=0, most=MAX_TABLE_ROWS),
        head_size=read_size(header, "embedding_length_per_layer_input"),
        taps=read_size(header, "ple.conv_kernel", least=2, most=MAX_TAPS),
        boundary=read_size(header, "ple.eos_token_id", least=0, most=config.vocab_size - 1),
    )


def _read_integers(header: Header, key: str, default: list[int] | None = None) -> tuple[int, ...]:
    key = f"{header.get('general.architecture', str)}.{key}"
    values = header.get(key, np.ndarray, None if default is None else np.array(default, int))
    if values.size and values.dtype.kind not in "iu":
        raise header.error(f"{key!r} should hold whole numbers, not {values.dtype}")
    return tuple(values.tolist())
