"""What a plain transformer's checkpoint holds, and what GGUF calls it."""

from collections.abc import Callable, Iterator

import numpy as np
from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.rope import add_rope
from jinfer.hub.weights import EMBEDDING, HEAD, Weight
from jinfer.models.config import MAX_BLOCKS
from jinfer.weights.header import MAX_STRINGS


def add_attention(writer: GGUFWriter, config: HFConfig, head_size: int | None) -> tuple[int, int, int, int]:
    """Writes the keys that every architecture has, and gives the width, the heads, the key heads and their size."""
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    kv_heads = config.get("num_key_value_heads", int, heads)
    head_size = config.get("head_dim", int, head_size or width // heads)
    if heads % kv_heads or head_size % 2:
        raise config.error(f"{heads} heads of size {head_size} with {kv_heads} key heads are not a valid attention")
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.error(f"the activation {activation!r} is not supported, only silu")
    writer.add_context_length(config.get("max_position_embeddings", int))
    writer.add_embedding_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", float, 1e-6))
    return width, heads, kv_heads, head_size


def transformer(
    writer: GGUFWriter,
    config: HFConfig,
    *,
    interleaved: bool = False,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    head_size: int | None = None,
    feed_forward: Callable[[int], Iterator[Weight]] | None = None,
) -> Iterator[Weight]:
    """Lists attention and a gated MLP for every block. `feed_forward` may list other weights in place of the MLP."""
    blocks, hidden = config.count("num_hidden_layers", MAX_BLOCKS), config.get("intermediate_size", int)
    width, heads, kv_heads, head_size = add_attention(writer, config, head_size)
    _refuse_windows(config, blocks)
    writer.add_block_count(blocks)
    writer.add_feed_forward_length(hidden)
    for name, values in add_rope(writer, config, head_size).items():
        yield Weight(name, values, values.shape)

    def interleave(rows: np.ndarray) -> np.ndarray:
        # transformers rotates the pairs (i, i + d/2) of a head, and GGUF's llama rotates (2i, 2i + 1).
        return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)

    order = interleave if interleaved else None
    bias, mlp_bias = config.get("attention_bias", bool, False), config.get("mlp_bias", bool, False)
    queries, keys = heads * head_size, kv_heads * head_size
    block = [
        ("attn_norm", "input_layernorm", (width,), False, None),
        ("attn_q", "self_attn.q_proj", (queries, width), qkv_bias or bias, order),
        ("attn_k", "self_attn.k_proj", (keys, width), qkv_bias or bias, order),
        ("attn_v", "self_attn.v_proj", (keys, width), qkv_bias or bias, None),
        *[(f"attn_{x}_norm", f"self_attn.{x}_norm", (head_size,), False, None) for x in "qk" if qk_norm],
        ("attn_output", "self_attn.o_proj", (width, queries), bias and not qkv_bias, None),
        ("ffn_norm", "post_attention_layernorm", (width,), False, None),
    ]
    mlp = [
        ("ffn_gate", "mlp.gate_proj", (hidden, width), mlp_bias, None),
        ("ffn_up", "mlp.up_proj", (hidden, width), mlp_bias, None),
        ("ffn_down", "mlp.down_proj", (width, hidden), mlp_bias, None),
    ]
    if feed_forward is None:
        block += mlp
    vocabulary = config.count("vocab_size", MAX_STRINGS)
    yield Weight(EMBEDDING, "model.embed_tokens.weight", (vocabulary, width))
    for i in range(blocks):
        for name, source, shape, biased, rearrange in block:
            yield Weight(f"blk.{i}.{name}.weight", f"model.layers.{i}.{source}.weight", shape, rearrange)
            if biased:
                yield Weight(f"blk.{i}.{name}.bias", f"model.layers.{i}.{source}.bias", shape[:1], rearrange)
        if feed_forward:
            yield from feed_forward(i)
    yield Weight("output_norm.weight", "model.norm.weight", (width,))
    yield Weight(HEAD, "lm_head.weight", (vocabulary, width))


def _refuse_windows(config: HFConfig, blocks: int) -> None:
    kinds = {str(kind) for kind in config.get("layer_types", list, [])} - {"full_attention"}
    # Qwen's configs name a window even when it is off, and it applies only from max_window_layers on.
    if config.get("use_sliding_window", bool, False) and config.values.get("sliding_window", 4096):
        first = config.values.get("max_window_layers", 28)
        if not config.values.get("layer_types") and not (isinstance(first, int) and first >= blocks):
            kinds.add("sliding_attention")
    if kinds:
        raise config.error(f"layers of type {', '.join(sorted(kinds))} are not supported")
