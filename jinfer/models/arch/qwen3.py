"""Qwen3: each query and key head is normalised before RoPE, which pairs the halves of a head."""

from jinfer.models.decoder import Layer, Params, load_decoder
from jinfer.models.layers.dense import load_attention, load_feed_forward
from jinfer.models.layers.rope import load_rope
from jinfer.models.loader import WeightLoader
from jinfer.options.model import ModelOptions


def load_params(source: WeightLoader, options: ModelOptions) -> Params:
    def layer(prefix: str, _: bool) -> Layer:
        return Layer(load_attention(source, prefix, head_norms=True), load_feed_forward(source, prefix))

    return load_decoder(source, layer, load_rope(source, options, interleaved=False))
