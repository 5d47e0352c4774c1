"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B and Qwen3-Coder: Qwen3's attention, and no shared expert."""

from jinfer.models.config import read_config, read_experts
from jinfer.models.layers.attention import AttentionSpec
from jinfer.models.layers.moe import MoESpec
from jinfer.models.layers.rope import read_rope
from jinfer.models.specs import LayerSpec, ModelSpec
from jinfer.weights.header import Header


def read_spec(header: Header) -> ModelSpec:
    experts = read_experts(header)
    config = read_config(header, experts)
    attention = AttentionSpec.of(config, read_rope(header, config), qk_norm=True)
    layer = LayerSpec(attention, MoESpec(experts))
    return ModelSpec(header, config, (layer,) * config.layers)
