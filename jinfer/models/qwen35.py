"""Qwen3.5, 3.6 and 3.8: delta nets with gated attention every few layers, and dense or mixed feed-forward blocks."""

from jinfer.models.decoder import Layer, Params, load_decoder
from jinfer.models.delta_net import load_delta_net
from jinfer.models.layers import load_attention, load_feed_forward
from jinfer.models.mixture import load_mixture
from jinfer.models.rope import load_rope
from jinfer.models.source import Source
from jinfer.options.model import ModelOptions


def load_params(source: Source, options: ModelOptions) -> Params:
    c, norm = source.config, "post_attention_norm"

    def layer(prefix: str, recurrent: bool) -> Layer:
        return Layer(
            load_delta_net(source, prefix, c.delta)
            if recurrent and c.delta
            else load_attention(source, prefix, head_norms=True, gated=True),
            load_mixture(source, prefix, norm, c.experts) if c.experts else load_feed_forward(source, prefix, norm),
        )

    return load_decoder(source, layer, load_rope(source, options, interleaved=False))
