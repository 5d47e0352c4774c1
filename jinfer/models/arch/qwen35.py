"""Qwen3.5, 3.6 and 3.8: delta nets with gated attention every few layers, and dense or mixed feed-forward blocks."""

from jinfer.models.decoder import Layer, Params, load_decoder
from jinfer.models.layers.delta_net import load_delta_net
from jinfer.models.layers.dense import MLP, Attention, load_attention, load_feed_forward
from jinfer.models.layers.moe import MoE, load_mixture
from jinfer.models.layers.rope import load_rope
from jinfer.models.loader import WeightLoader
from jinfer.options.model import ModelOptions


def load_params(source: WeightLoader, options: ModelOptions) -> Params:
    def layer(prefix: str, recurrent: bool) -> Layer:
        if recurrent and (sizes := source.config.delta):
            return Layer(load_delta_net(source, prefix, sizes), _load_feed_forward(source, prefix))
        return Layer(*load_blocks(source, prefix))

    return load_decoder(source, layer, load_rope(source, options, interleaved=False))


def load_blocks(source: WeightLoader, prefix: str) -> tuple[Attention, MLP | MoE]:
    """Those of a layer with attention."""
    return load_attention(source, prefix, head_norms=True, gated=True), _load_feed_forward(source, prefix)


def _load_feed_forward(source: WeightLoader, prefix: str) -> MLP | MoE:
    sizes, norm = source.config.experts, "post_attention_norm"
    return load_mixture(source, prefix, norm, sizes) if sizes else load_feed_forward(source, prefix, norm)
