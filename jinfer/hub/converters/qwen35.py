"""Converts checkpoints of the Qwen3.5 family, which mix Gated DeltaNet layers with gated attention."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.converters.layers import add_attention, gated_mlp, matrix, norm, prefixed, routed_experts
from jinfer.hub.converters.rope import add_rope
from jinfer.hub.weights import EMBEDDING, HEAD, Weight
from jinfer.models.config import MAX_BLOCKS
from jinfer.weights.header import MAX_STRINGS


class HybridModel:
    """Writes the keys that the family shares, and lists the weights of each kind of sublayer."""

    def __init__(self, writer: GGUFWriter, config: HFConfig, moe: bool) -> None:
        layers = config.count("num_hidden_layers", MAX_BLOCKS)
        width, heads, kv_heads, head_size = add_attention(writer, config, default_head_size=256)
        if config.get("attention_bias", bool, False):
            raise config.error("attention_bias is not supported in this architecture")
        interval = _attention_interval(config, layers)
        self.width = width
        self.has_mtp = bool(config.values.get("mtp_num_hidden_layers"))
        self.is_recurrent = [(index + 1) % interval > 0 for index in range(layers)]
        writer.add_block_count(layers + 1 if self.has_mtp else layers)
        writer.add_full_attention_interval(interval)
        if self.has_mtp:
            writer.add_nextn_predict_layers(1)
        add_rope(writer, config, head_size, multimodal=True)  # none of its scalings needs a tensor

        self.attention = [
            matrix("attn_q", "self_attn.q_proj", 2 * heads * head_size, width),
            matrix("attn_k", "self_attn.k_proj", kv_heads * head_size, width),
            matrix("attn_v", "self_attn.v_proj", kv_heads * head_size, width),
            zero_centered_norm("attn_q_norm", "self_attn.q_norm", head_size),
            zero_centered_norm("attn_k_norm", "self_attn.k_norm", head_size),
            matrix("attn_output", "self_attn.o_proj", width, heads * head_size),
        ]
        self.delta_net = _delta_net(writer, config, width)
        self.feed_forward = _moe(writer, config, width) if moe else _mlp(writer, config, width)
        vocabulary = config.count("vocab_size", MAX_STRINGS)
        self.embedding = Weight(EMBEDDING, "model.embed_tokens.weight", (vocabulary, width))
        self.head = Weight(HEAD, "lm_head.weight", (vocabulary, width))


def convert(writer: GGUFWriter, config: HFConfig, *, moe: bool = False) -> Iterator[Weight]:
    """Writes the keys, and lists the tensors of the layers and then of the MTP block, if there is one."""
    model = HybridModel(writer, config, moe)
    width = model.width
    layers = len(model.is_recurrent)

    def layer(index: int, module: str, mixer: list[Weight]) -> Iterator[Weight]:
        mixer_norm = zero_centered_norm("attn_norm", "input_layernorm", width)
        ffn_norm = zero_centered_norm("post_attention_norm", "post_attention_layernorm", width)
        return prefixed(f"blk.{index}", module, [mixer_norm, *mixer, ffn_norm, *model.feed_forward])

    yield model.embedding
    for index, is_recurrent in enumerate(model.is_recurrent):
        yield from layer(index, f"model.layers.{index}", model.delta_net if is_recurrent else model.attention)
    if model.has_mtp:
        yield from layer(layers, "mtp.layers.0", model.attention)
        mtp = [
            matrix("eh_proj", "fc", width, 2 * width),
            zero_centered_norm("enorm", "pre_fc_norm_embedding", width),
            zero_centered_norm("hnorm", "pre_fc_norm_hidden", width),
            zero_centered_norm("shared_head_norm", "norm", width),
        ]
        yield from prefixed(f"blk.{layers}.nextn", "mtp", mtp)
    yield zero_centered_norm("output_norm", "model.norm", width)
    yield model.head


def zero_centered_norm(name: str, source: str, size: int) -> Weight:
    """Lists a norm whose scale the checkpoint stores as its distance from 1. A 16-bit sum would round most away."""
    return replace(norm(name, source, size), rearrange=lambda offsets: offsets.astype(np.float32) + 1)


def _attention_interval(config: HFConfig, layers: int) -> int:
    """Returns n, where every nth layer has full attention."""
    kinds = config.get("layer_types", list, [])
    if not kinds:
        return config.get("full_attention_interval", int, 4)
    kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
    interval = [*kinds, "full_attention"].index("full_attention") + 1
    if kinds != ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(layers)]:
        raise config.error(f"layer_types must be {layers} of linear_attention, with full_attention at equal intervals")
    return interval


def _delta_net(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    key_heads = config.get("linear_num_key_heads", int, 16)
    heads = config.get("linear_num_value_heads", int, 32)
    size = config.get("linear_key_head_dim", int, 128)
    kernel_size = config.get("linear_conv_kernel_dim", int, 4)
    if config.get("linear_value_head_dim", int, 128) != size:
        raise config.error("GGUF cannot express a linear_value_head_dim other than linear_key_head_dim")
    if heads % key_heads:
        raise config.error(f"{heads} value heads with {key_heads} key heads are not a valid delta net")
    qk_rows = 2 * key_heads * size
    inner = heads * size
    if inner >= 2**32:
        raise config.error(f"{heads} value heads of size {size} are more than GGUF can express")
    writer.add_ssm_conv_kernel(kernel_size)
    writer.add_ssm_state_size(size)
    writer.add_ssm_group_count(key_heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(inner)

    def reorder(rows: np.ndarray) -> np.ndarray:
        # transformers keeps the value heads of one key head together; in GGUF, head j belongs to j mod key_heads.
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    def reorder_qkv(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[:qk_rows], reorder(rows[qk_rows:])]).reshape(len(rows), -1)

    def decay(logs: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # the converter refuses what is not finite
            return -np.exp(reorder(logs).astype(np.float32))

    channels = qk_rows + inner
    convolution = Weight("ssm_conv1d.weight", "linear_attn.conv1d.weight", (channels, kernel_size), reorder_qkv)
    return [
        Weight("attn_qkv.weight", "linear_attn.in_proj_qkv.weight", (channels, width), reorder_qkv),
        Weight("attn_gate.weight", "linear_attn.in_proj_z.weight", (inner, width), reorder),
        Weight("ssm_beta.weight", "linear_attn.in_proj_b.weight", (heads, width), reorder),
        Weight("ssm_alpha.weight", "linear_attn.in_proj_a.weight", (heads, width), reorder),
        replace(convolution, stored_shape=(channels, 1, kernel_size), always_f32=True),
        Weight("ssm_a", "linear_attn.A_log", (heads,), decay),
        Weight("ssm_dt.bias", "linear_attn.dt_bias", (heads,), reorder),
        norm("ssm_norm", "linear_attn.norm", size),
        Weight("ssm_out.weight", "linear_attn.out_proj.weight", (width, inner), lambda rows: reorder(rows.T).T),
    ]


def _mlp(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    hidden = config.get("intermediate_size", int)
    writer.add_feed_forward_length(hidden)
    return gated_mlp("mlp", width, hidden)


def _moe(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    routed = routed_experts(writer, config, width)
    hidden = config.get("shared_expert_intermediate_size", int)
    writer.add_expert_shared_feed_forward_length(hidden)
    gate = Weight(
        "ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (width,), np.ravel, stored_shape=(1, width)
    )
    return [*routed, gate, *gated_mlp("mlp.shared_expert", width, hidden, suffix="_shexp")]
