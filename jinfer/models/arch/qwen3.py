"""Qwen3: each query and key head is normalised before RoPE, which pairs the halves of a head."""

from jinfer.models.config import read_config
from jinfer.models.layers.attention import AttentionSpec
from jinfer.models.layers.mlp import MLPSpec
from jinfer.models.layers.rope import read_rope
from jinfer.models.specs import LayerSpec, ModelSpec
from jinfer.weights.header import Header


def read_spec(header: Header) -> ModelSpec:
    config = read_config(header)
    attention = AttentionSpec.of(config, read_rope(header, config), qk_norm=True)
    layer = LayerSpec(attention, MLPSpec(config.ffn_width))
    return ModelSpec(header, config, (layer,) * config.layers)
