"""What a checkpoint of the Qwen3.5 family holds, and what GGUF calls it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.rope import add_rope
from jinfer.hub.transformer import add_attention
from jinfer.hub.weights import EMBEDDING, HEAD, ExpertTensors, Weight
from jinfer.models.config import MAX_BLOCKS
from jinfer.weights.header import MAX_STRINGS

MAX_EXPERTS = 1 << 16


class Hybrid:
    """Writes the keys of gated delta nets with a gated attention every few blocks, and lists each block's weights."""

    def __init__(self, writer: GGUFWriter, config: HFConfig, moe: bool) -> None:
        blocks = config.count("num_hidden_layers", MAX_BLOCKS)
        width, heads, kv_heads, head_size = add_attention(writer, config, 256)
        if config.get("attention_bias", bool, False):
            raise config.error("attention_bias is not supported in this architecture")
        interval, self.mtp = _interval(config, blocks), bool(config.values.get("mtp_num_hidden_layers"))
        self.width, self.recurrent = width, [(i + 1) % interval > 0 for i in range(blocks)]
        writer.add_block_count(blocks + self.mtp)
        writer.add_full_attention_interval(interval)
        if self.mtp:
            writer.add_nextn_predict_layers(1)
        add_rope(writer, config, head_size, multimodal=True)  # none of its scalings needs a tensor

        self.attention = [
            matrix("attn_q", "self_attn.q_proj", 2 * heads * head_size, width),
            *[matrix(f"attn_{x}", f"self_attn.{x}_proj", kv_heads * head_size, width) for x in "kv"],
            *[norm(f"attn_{x}_norm", f"self_attn.{x}_norm", head_size) for x in "qk"],
            matrix("attn_output", "self_attn.o_proj", width, heads * head_size),
        ]
        self.delta_net = _delta_net(writer, config, width)
        self.feed_forward = (_mixture if moe else _dense)(writer, config, width)
        shape = config.count("vocab_size", MAX_STRINGS), width
        self.embedding = Weight(EMBEDDING, "model.embed_tokens.weight", shape)
        self.head = Weight(HEAD, "lm_head.weight", shape)


def qwen35(writer: GGUFWriter, config: HFConfig, *, moe: bool = False) -> Iterator[Weight]:
    """The layers, then the MTP block if there is one."""
    model = Hybrid(writer, config, moe)
    width, blocks = model.width, len(model.recurrent)

    def block(index: int, module: str, mixer: list[Weight]) -> Iterator[Weight]:
        before = norm("attn_norm", "input_layernorm", width)
        between = norm("post_attention_norm", "post_attention_layernorm", width)
        return inside(f"blk.{index}", module, [before, *mixer, between, *model.feed_forward])

    yield model.embedding
    for i, recurrent in enumerate(model.recurrent):
        yield from block(i, f"model.layers.{i}", model.delta_net if recurrent else model.attention)
    if model.mtp:
        yield from block(blocks, "mtp.layers.0", model.attention)
        norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "shared_head_norm": "norm"}
        extras = [matrix("eh_proj", "fc", width, 2 * width), *[norm(*names, width) for names in norms.items()]]
        yield from inside(f"blk.{blocks}.nextn", "mtp", extras)
    yield norm("output_norm", "model.norm", width)
    yield model.head


def _interval(config: HFConfig, blocks: int) -> int:
    if not (kinds := config.get("layer_types", list, [])):
        return config.get("full_attention_interval", int, 4)
    kinds = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
    interval = [*kinds, "full_attention"].index("full_attention") + 1
    if kinds != ["linear_attention" if (i + 1) % interval else "full_attention" for i in range(blocks)]:
        raise config.error(f"layer_types must be {blocks} of linear_attention, with full_attention at equal intervals")
    return interval


def _delta_net(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    key_heads, heads = config.get("linear_num_key_heads", int, 16), config.get("linear_num_value_heads", int, 32)
    size, taps = config.get("linear_key_head_dim", int, 128), config.get("linear_conv_kernel_dim", int, 4)
    if config.get("linear_value_head_dim", int, 128) != size:
        raise config.error("GGUF cannot express a linear_value_head_dim other than linear_key_head_dim")
    if heads % key_heads:
        raise config.error(f"{heads} value heads with {key_heads} key heads are not a valid delta net")
    keys, inner = key_heads * size, heads * size
    if inner >= 2**32:
        raise config.error(f"{heads} value heads of size {size} are more than GGUF can express")
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_state_size(size)
    writer.add_ssm_group_count(key_heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(inner)

    def deal(rows: np.ndarray) -> np.ndarray:
        # transformers keeps the value heads of one key head together; in GGUF, head j belongs to j mod key_heads.
        return rows.reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)

    def deal_values(rows: np.ndarray) -> np.ndarray:
        return np.concatenate([rows[: 2 * keys], deal(rows[2 * keys :])]).reshape(len(rows), -1)

    def decay(logs: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # the converter refuses what is not finite
            return -np.exp(deal(logs).astype(np.float32))

    channels = 2 * keys + inner
    convolution = Weight("ssm_conv1d.weight", "linear_attn.conv1d.weight", (channels, taps), deal_values)
    return [
        Weight("attn_qkv.weight", "linear_attn.in_proj_qkv.weight", (channels, width), deal_values),
        Weight("attn_gate.weight", "linear_attn.in_proj_z.weight", (inner, width), deal),
        Weight("ssm_beta.weight", "linear_attn.in_proj_b.weight", (heads, width), deal),
        Weight("ssm_alpha.weight", "linear_attn.in_proj_a.weight", (heads, width), deal),
        replace(convolution, stored_shape=(channels, 1, taps), always_f32=True),
        Weight("ssm_a", "linear_attn.A_log", (heads,), decay),
        Weight("ssm_dt.bias", "linear_attn.dt_bias", (heads,), deal),
        Weight("ssm_norm.weight", "linear_attn.norm.weight", (size,)),
        Weight("ssm_out.weight", "linear_attn.out_proj.weight", (width, inner), lambda rows: deal(rows.T).T),
    ]


def _dense(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    writer.add_feed_forward_length(hidden := config.get("intermediate_size", int))
    return [matrix(f"ffn_{role}", f"mlp.{role}_proj", *shape) for role, shape in _gated(width, hidden)]


def routed_experts(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    """Writes the keys of a mixture's routed experts, and lists their weights with the router's."""
    count, used = config.count("num_experts", MAX_EXPERTS), config.get("num_experts_per_tok", int)
    if used > count:
        raise config.error(f"num_experts_per_tok is {used}, but there are only {count} experts")
    writer.add_expert_count(count)
    writer.add_expert_used_count(used)
    writer.add_expert_feed_forward_length(hidden := config.get("moe_intermediate_size", int))
    experts = partial(ExpertTensors, "mlp.experts")
    return [
        Weight("ffn_gate_inp.weight", "mlp.gate.weight", (count, width), always_f32=True),
        *[Weight(f"ffn_{x}_exps.weight", experts(x), (count, *shape)) for x, shape in _gated(width, hidden)],
    ]


def _mixture(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    routed = routed_experts(writer, config, width)
    shared = config.get("shared_expert_intermediate_size", int)
    writer.add_expert_shared_feed_forward_length(shared)
    return [
        *routed,
        Weight("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (width,), np.ravel, (1, width)),
        *[matrix(f"ffn_{x}_shexp", f"mlp.shared_expert.{x}_proj", *shape) for x, shape in _gated(width, shared)],
    ]


def _gated(width: int, hidden: int) -> list[tuple[str, tuple[int, int]]]:
    return [("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))]


def matrix(name: str, source: str, rows: int, columns: int) -> Weight:
    return Weight(f"{name}.weight", f"{source}.weight", (rows, columns))


def norm(name: str, source: str, size: int) -> Weight:
    # The checkpoint stores the distance from 1, most of which a sum in 16 bits would round away.
    return Weight(f"{name}.weight", f"{source}.weight", (size,), lambda offsets: offsets.astype(np.float32) + 1)


def inside(prefix: str, module: str, weights: list[Weight]) -> Iterator[Weight]:
    for weight in weights:
        old = weight.source
        source = replace(old, module=f"{module}.{old.module}") if isinstance(old, ExpertTensors) else f"{module}.{old}"
        yield replace(weight, name=f"{prefix}.{weight.name}", source=source)
