"""The metadata keys and the tensors of the layers that several architectures share."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.weights import ExpertTensors, Weight

MAX_EXPERTS = 1 << 16


class AttentionSizes(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_size: int


def add_attention(writer: GGUFWriter, config: HFConfig, default_head_size: int | None) -> AttentionSizes:
    """Writes the keys that every architecture has, and returns the sizes among them."""
    width = config.get("hidden_size", int)
    heads = config.get("num_attention_heads", int)
    kv_heads = config.get("num_key_value_heads", int, heads)
    head_size = config.get("head_dim", int, default_head_size or width // heads)
    if heads % kv_heads or head_size % 2:
        raise config.error(f"{heads} heads of size {head_size} with {kv_heads} key heads are not a valid attention")
    activation = config.get("hidden_act", str, "silu")
    if activation not in ("silu", "swish"):
        raise config.error(f"the activation {activation!r} is not supported, only silu")
    writer.add_context_length(config.get("max_position_embeddings", int))
    writer.add_embedding_length(width)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", float, 1e-6))
    return AttentionSizes(width, heads, kv_heads, head_size)


def routed_experts(writer: GGUFWriter, config: HFConfig, width: int) -> list[Weight]:
    """Writes the keys of an MoE's routed experts, and lists their weights with the router's."""
    count = config.count("num_experts", MAX_EXPERTS)
    used = config.get("num_experts_per_tok", int)
    if used > count:
        raise config.error(f"num_experts_per_tok is {used}, but there are only {count} experts")
    hidden = config.get("moe_intermediate_size", int)
    writer.add_expert_count(count)
    writer.add_expert_used_count(used)
    writer.add_expert_feed_forward_length(hidden)
    return [
        Weight("ffn_gate_inp.weight", "mlp.gate.weight", (count, width), always_f32=True),
        Weight("ffn_gate_exps.weight", ExpertTensors("mlp.experts", "gate"), (count, hidden, width)),
        Weight("ffn_up_exps.weight", ExpertTensors("mlp.experts", "up"), (count, hidden, width)),
        Weight("ffn_down_exps.weight", ExpertTensors("mlp.experts", "down"), (count, width, hidden)),
    ]


def gated_mlp(module: str, width: int, hidden: int, suffix: str = "", bias: bool = False) -> list[Weight]:
    """Lists the gate, up and down projections in `module`. Their names in GGUF end with `suffix`."""
    return [
        *with_bias(matrix(f"ffn_gate{suffix}", f"{module}.gate_proj", hidden, width), bias),
        *with_bias(matrix(f"ffn_up{suffix}", f"{module}.up_proj", hidden, width), bias),
        *with_bias(matrix(f"ffn_down{suffix}", f"{module}.down_proj", width, hidden), bias),
    ]


def matrix(name: str, source: str, rows: int, columns: int) -> Weight:
    return Weight(f"{name}.weight", f"{source}.weight", (rows, columns))


def norm(name: str, source: str, size: int) -> Weight:
    return Weight(f"{name}.weight", f"{source}.weight", (size,))


def with_bias(weight: Weight, bias: bool = True) -> list[Weight]:
    """Lists a matrix or a norm's scale, and then its bias if it has one."""
    if not bias:
        return [weight]
    name = weight.name.removesuffix(".weight")
    source = str(weight.source).removesuffix(".weight")
    return [weight, Weight(f"{name}.bias", f"{source}.bias", weight.shape[:1], weight.rearrange)]


def prefixed(prefix: str, module: str, weights: list[Weight]) -> Iterator[Weight]:
    """Puts `prefix` before each weight's name in GGUF, and `module` before its name in the checkpoint."""
    for weight in weights:
        name = f"{prefix}.{weight.name}"
        if isinstance(weight.source, ExpertTensors):
            experts = replace(weight.source, module=f"{module}.{weight.source.module}")
            yield replace(weight, name=name, source=experts)
        else:
            yield replace(weight, name=name, source=f"{module}.{weight.source}")
