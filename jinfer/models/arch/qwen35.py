"""Qwen3.5, 3.6 and 3.8: gated delta nets, with gated attention every few layers, and an MLP or a mixture of experts."""

from dataclasses import replace

import numpy as np

from jinfer.models.config import MAX_HEAD, Config, DeltaSizes, read_config, read_experts, read_size
from jinfer.models.layers.attention import AttentionSpec
from jinfer.models.layers.base import SublayerSpec
from jinfer.models.layers.delta_net import DeltaNetSpec
from jinfer.models.layers.mlp import MLPSpec
from jinfer.models.layers.moe import MoESpec
from jinfer.models.layers.rope import read_rope
from jinfer.models.specs import LayerSpec, ModelSpec
from jinfer.weights.header import Header


def read_spec(header: Header, has_experts: bool = False) -> ModelSpec:
    config = read_hybrid_config(header, has_experts)
    assert config.delta
    feed_forward: SublayerSpec = MLPSpec(config.ffn_width, norm="post_attention_norm")
    if config.experts:
        feed_forward = MoESpec(config.experts, shared_width=config.ffn_width, norm="post_attention_norm")
    attention = AttentionSpec.of(config, read_rope(header, config), qk_norm=True, gated=True)
    attention_layer = LayerSpec(attention, feed_forward)
    recurrent_layer = LayerSpec(DeltaNetSpec(config.delta), feed_forward)
    layers = tuple(recurrent_layer if recurrent else attention_layer for recurrent in config.recurrent)
    return ModelSpec(header, config, layers, mtp_layer=attention_layer if config.draft_blocks else None)


def read_hybrid_config(header: Header, has_experts: bool) -> Config:
    """Reads the usual sizes, those of the delta nets, and which layers are delta nets."""
    if has_experts:
        config = read_config(header, read_experts(header), read_size(header, "expert_shared_feed_forward_length"))
    else:
        config = read_config(header)
    by_interval = np.arange(1, config.layers + 1) % read_size(header, "full_attention_interval", 4) != 0
    recurrent = header.get(f"{config.architecture}.attention.recurrent_layers", np.ndarray, by_interval)
    if len(recurrent) < config.layers:
        raise header.error(f"attention.recurrent_layers names {len(recurrent)} of {config.layers} layers")
    delta = DeltaSizes(
        key_heads=read_size(header, "ssm.group_count", most=MAX_HEAD),
        value_heads=read_size(header, "ssm.time_step_rank", most=MAX_HEAD),
        head_size=read_size(header, "ssm.state_size", most=MAX_HEAD),
        taps=read_size(header, "ssm.conv_kernel", most=MAX_HEAD),
    )
    return replace(config, recurrent=tuple(map(bool, recurrent[: config.layers])), delta=delta)
