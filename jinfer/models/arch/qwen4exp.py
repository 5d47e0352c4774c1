"""Qwen3.8-Flash-Next: Qwen3.5's mixture of experts on parallel streams, with sparse attention and hashed n-grams."""

from typing import Any

from jinfer.models.config import HyperSizes
from jinfer.models.decoder import Layer, Params, load_decoder
from jinfer.models.layers.delta_net import load_delta_net
from jinfer.models.layers.dense import load_attention
from jinfer.models.layers.hyper_connections import HyperMixer, HyperMoE, load_gates, load_stream_head
from jinfer.models.layers.moe import load_mixture
from jinfer.models.layers.ngrams import load_ngrams
from jinfer.models.layers.rope import load_rope
from jinfer.models.layers.sparse_attention import load_sparse_attention
from jinfer.models.loader import WeightLoader
from jinfer.options.model import ModelOptions


def load_params(source: WeightLoader, options: ModelOptions) -> Params:
    ngrams, streams = source.config.ngrams, _streams(source)

    def layer(prefix: str, recurrent: bool) -> Layer:
        mixer, feed_forward = load_blocks(source, prefix, recurrent)
        if ngrams and prefix == f"blk.{ngrams.layer}":
            return Layer(load_ngrams(source, prefix, ngrams, mixer), feed_forward)
        return Layer(mixer, feed_forward)

    rope = load_rope(source, options, interleaved=False)
    return load_decoder(source, layer, rope, lambda output: load_stream_head(source, "output_hc", streams, output))


def load_blocks(source: WeightLoader, prefix: str, recurrent: bool = False) -> tuple[HyperMixer, HyperMoE]:
    delta, experts, streams = source.config.delta, source.config.experts, _streams(source)
    assert delta and experts
    mixer = load_delta_net(source, prefix, delta, None, sigmoid_gate=True) if recurrent else _attention(source, prefix)
    return (
        HyperMixer(load_gates(source, f"{prefix}.hc_attn", streams), mixer),
        HyperMoE(load_gates(source, f"{prefix}.hc_ffn", streams), load_mixture(source, prefix, None, experts)),
    )


def _attention(source: WeightLoader, prefix: str) -> Any:
    if source.config.group_of(int(prefix.removeprefix("blk."))):
        return load_sparse_attention(source, prefix)
    source.pass_over(f"{prefix}.indexer.")  # a dense block may still have one
    return load_attention(source, prefix, head_norms=True, gated=True, norm=None)


def _streams(source: WeightLoader) -> HyperSizes:
    assert source.config.streams
    return source.config.streams
