"""Converts a Llama-style decoder, in which every layer has attention and a feed-forward network."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.converters.layers import add_attention, gated_mlp, matrix, norm, prefixed, with_bias
from jinfer.hub.converters.rope import add_rope
from jinfer.hub.weights import EMBEDDING, HEAD, Weight
from jinfer.models.config import MAX_BLOCKS
from jinfer.weights.header import MAX_STRINGS


def convert_decoder(
    writer: GGUFWriter,
    config: HFConfig,
    *,
    interleaved_rope: bool = False,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    default_head_size: int | None = None,
    feed_forward: list[Weight] | None = None,
) -> Iterator[Weight]:
    """Writes the keys and lists the tensors. `feed_forward` lists a layer's weights in place of the gated MLP's."""
    layers = config.count("num_hidden_layers", MAX_BLOCKS)
    hidden = config.get("intermediate_size", int)
    width, heads, kv_heads, head_size = add_attention(writer, config, default_head_size)
    _refuse_sliding_windows(config, layers)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(hidden)
    for name, values in add_rope(writer, config, head_size).items():
        yield Weight(name, values, values.shape)

    def interleave(rows: np.ndarray) -> np.ndarray:
        # transformers rotates the pairs (i, i + d/2) of a head, and GGUF's llama rotates (2i, 2i + 1).
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    query = matrix("attn_q", "self_attn.q_proj", heads * head_size, width)
    key = matrix("attn_k", "self_attn.k_proj", kv_heads * head_size, width)
    value = matrix("attn_v", "self_attn.v_proj", kv_heads * head_size, width)
    output = matrix("attn_output", "self_attn.o_proj", width, heads * head_size)
    if interleaved_rope:
        query = replace(query, rearrange=interleave)
        key = replace(key, rearrange=interleave)
    attention_bias = config.get("attention_bias", bool, False)
    mlp_bias = config.get("mlp_bias", bool, False)

    layer = [norm("attn_norm", "input_layernorm", width)]
    for projection in (query, key, value):
        layer += with_bias(projection, qkv_bias or attention_bias)
    if qk_norm:
        layer.append(norm("attn_q_norm", "self_attn.q_norm", head_size))
        layer.append(norm("attn_k_norm", "self_attn.k_norm", head_size))
    layer += with_bias(output, attention_bias and not qkv_bias)
    layer.append(norm("ffn_norm", "post_attention_layernorm", width))
    layer += feed_forward or gated_mlp("mlp", width, hidden, bias=mlp_bias)

    vocabulary = config.count("vocab_size", MAX_STRINGS)
    yield Weight(EMBEDDING, "model.embed_tokens.weight", (vocabulary, width))
    for index in range(layers):
        yield from prefixed(f"blk.{index}", f"model.layers.{index}", layer)
    yield norm("output_norm", "model.norm", width)
    yield Weight(HEAD, "lm_head.weight", (vocabulary, width))


def _refuse_sliding_windows(config: HFConfig, layers: int) -> None:
    kinds = {str(kind) for kind in config.get("layer_types", list, [])} - {"full_attention"}
    # Qwen's configs name a window even when it is off, and it applies only from max_window_layers on.
    if config.get("use_sliding_window", bool, False) and config.values.get("sliding_window", 4096):
        first = config.values.get("max_window_layers", 28)
        if not config.values.get("layer_types") and not (isinstance(first, int) and first >= layers):
            kinds.add("sliding_attention")
    if kinds:
        raise config.error(f"layers of type {', '.join(sorted(kinds))} are not supported")
