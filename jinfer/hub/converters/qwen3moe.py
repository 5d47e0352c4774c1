"""Converts Qwen3's MoE checkpoints."""

from collections.abc import Iterator

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.converters.decoder import convert_decoder
from jinfer.hub.converters.layers import routed_experts
from jinfer.hub.weights import Weight


def convert(writer: GGUFWriter, config: HFConfig) -> Iterator[Weight]:
    """Writes the keys, and lists the weights of a decoder that has routed experts in every layer."""
    if not config.get("norm_topk_prob", bool, False):
        raise config.error("GGUF cannot express a qwen3_moe model without norm_topk_prob")
    if config.get("mlp_only_layers", list, []) or config.get("decoder_sparse_step", int, 1) != 1:
        raise config.error("GGUF cannot express layers without experts (mlp_only_layers, decoder_sparse_step)")
    # Unlike in the dense models, a window would apply to every layer, whatever max_window_layers says.
    if config.get("use_sliding_window", bool, False) and config.values.get("sliding_window", 4096):
        raise config.error("layers of type sliding_attention are not supported")
    if "num_local_experts" in config.values:  # as transformers 5 saves the count
        config = HFConfig(config.path, config.values | {"num_experts": config.values["num_local_experts"]})
    experts = routed_experts(writer, config, config.get("hidden_size", int))
    return convert_decoder(writer, config, qk_norm=True, feed_forward=experts)
