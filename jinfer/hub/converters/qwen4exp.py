"""Converts Qwen3.8-Flash-Next: Qwen3.5's MoE with hyper-connections, sparse attention and n-gram embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gguf import GGUFValueType, GGUFWriter

from jinfer.hub.checkpoint import HASH_LISTS, HFConfig
from jinfer.hub.converters.layers import matrix, prefixed
from jinfer.hub.converters.qwen35 import HybridModel, zero_centered_norm
from jinfer.hub.weights import Shards, Weight
from jinfer.models.config import TABLE


def convert(writer: GGUFWriter, config: HFConfig) -> Iterator[Weight]:
    """Writes the keys, and lists the tensors of the layers and then of the MTP block, if there is one."""
    gate = config.get("output_gate_type", str, "silu")
    if gate != "sigmoid":
        raise config.error(f"GGUF cannot express the output_gate_type {gate!r} in this architecture, only sigmoid")
    if not config.get("norm_topk_prob", bool, True):
        raise config.error("GGUF cannot express experts without norm_topk_prob in this architecture")
    model = HybridModel(writer, config, moe=True)
    width = model.width
    layers = len(model.is_recurrent)
    streams = config.get("hc_count", int, 4)
    rank = config.get("hc_lowrank", int, 320)
    _add_number(writer, "hyper_connection.count", streams)
    _add_number(writer, "hyper_connection.low_rank", rank)

    def hyper_gates(name: str, module: str, injects: bool = True) -> list[Weight]:
        weights = [
            zero_centered_norm(f"{name}_norm", f"{module}.hc_norm", streams * width),
            matrix(f"{name}_down", f"{module}.input_mix_weight_down", rank, streams * width),
            matrix(f"{name}_up", f"{module}.input_mix_weight_up", streams * width, rank),
        ]
        if injects:
            inject = matrix(f"{name}_inject", f"{module}.block_inject_weight", streams, streams * width)
            weights.append(replace(inject, always_f32=True))
        return weights

    attention = model.attention + _indexer(writer, config, model)
    mixer_gates = hyper_gates("hc_attn", "attn_hyper_connection")
    ffn_gates = hyper_gates("hc_ffn", "mlp_hyper_connection")

    def layer(index: int, module: str, mixer: list[Weight]) -> Iterator[Weight]:
        return prefixed(f"blk.{index}", module, [*mixer_gates, *mixer, *ffn_gates, *model.feed_forward])

    yield model.embedding
    yield from _ngram_embedding(writer, config, width, streams, model.is_recurrent)
    for index, is_recurrent in enumerate(model.is_recurrent):
        yield from layer(index, f"model.layers.{index}", model.delta_net if is_recurrent else attention)
    if model.has_mtp:
        yield from layer(layers, "mtp.layers.0", attention)
        halves = "mtp.fc_embedding.weight", "mtp.fc_hidden.weight"
        yield Weight(f"blk.{layers}.nextn.eh_proj.weight", halves, (width, 2 * width))
        mtp = [
            zero_centered_norm("enorm", "pre_fc_norm_embedding", width),
            zero_centered_norm("hnorm", "pre_fc_norm_hidden", streams * width),
            *hyper_gates("hc_head", "hyper_connection_mixer", injects=False),
        ]
        yield from prefixed(f"blk.{layers}.nextn", "mtp", mtp)
    yield from hyper_gates("output_hc", "model.hyper_connection_mixer", injects=False)
    yield model.head


def _indexer(writer: GGUFWriter, config: HFConfig, model: HybridModel) -> list[Weight]:
    """Writes the keys of sparse attention's indexer, if there is one, and lists its weights."""
    if config.values.get("indexer_n_heads") is None:
        return []
    heads = config.get("indexer_n_heads", int)
    size = config.get("indexer_head_dim", int)
    budget = config.get("indexer_budget", int)
    ratio = config.get("indexer_compress_ratio", int)
    if config.get("indexer_kv_heads", int, 1) != 1:
        raise config.error("an indexer with more than one key head is not supported")
    _add_number(writer, "attention.indexer.head_count", heads)
    _add_number(writer, "attention.indexer.key_length", size)
    _add_number(writer, "attention.indexer.top_k", budget)
    ratios = [0 if is_recurrent else ratio for is_recurrent in model.is_recurrent]
    if model.has_mtp:
        ratios.append(ratio)
    _add_list(writer, "attention.compress_ratios", ratios, GGUFValueType.UINT32)
    queries = heads * size
    fused = "self_attn.indexer.index_qk_proj.weight"
    fused_shape = queries + size, model.width
    return [
        Weight("indexer.q_proj.weight", fused, (queries, model.width), lambda rows: rows[:queries], fused_shape),
        Weight("indexer.k_proj.weight", fused, (size, model.width), lambda rows: rows[queries:], fused_shape),
        zero_centered_norm("indexer.q_norm", "self_attn.indexer.q_layernorm", size),
        zero_centered_norm("indexer.k_norm", "self_attn.indexer.k_layernorm", size),
    ]


def _ngram_embedding(
    writer: GGUFWriter, config: HFConfig, width: int, streams: int, is_recurrent: Sequence[bool]
) -> Iterator[Weight]:
    """Writes the keys of the n-gram embedding (PLE), if there is one, and lists its weights."""
    layer_ids = config.get("ple_layer_ids", list, [])
    if not layer_ids:
        return
    supported = [[index + 1] for index, recurrent in enumerate(is_recurrent) if recurrent]
    if layer_ids not in supported:
        raise config.error(f"ple_layer_ids is {layer_ids!r:.60}, but GGUF can express only one delta-net layer")
    layer = layer_ids[0] - 1
    ngram_size = config.get("ngram_size", int, 3)
    heads_per_ngram = config.get("heads_per_ngram", int, 8)
    embedding_size = config.get("ple_embed_dim", int, width)
    kernel_size = config.get("ple_conv_kernel_size", int, 4)
    heads = (ngram_size - 1) * heads_per_ngram
    if heads == 0 or embedding_size % heads:
        raise config.error(f"ple_embed_dim is {embedding_size}, which does not divide among {heads} heads of n-grams")
    _add_list(writer, "ple.layers", [layer], GGUFValueType.UINT32)
    _add_number(writer, "ple.ngram_size", ngram_size)
    _add_number(writer, "ple.heads_per_ngram", heads_per_ngram)
    _add_number(writer, "ple.conv_kernel", kernel_size)
    _add_number(writer, "embedding_length_per_layer_input", embedding_size // heads)
    _add_number(writer, "ple.eos_token_id", _eos_token(config))
    if config.values.get("image_token_id") is not None:
        _add_number(writer, "ple.image_token_id", config.get("image_token_id", int))

    module = f"model.layers.{layer}.ple"
    if "hash_lists" in config.values:  # they are among the weights, which may not have been downloaded yet
        rows = _add_hash_lists(writer, config, f"{module}.ple_embedding", ngram_size, heads)
        padded = rows + -rows % config.get("make_ngram_vocab_size_divisible_by", int, 128)
        yield Weight(TABLE, Shards(f"{module}.ple_embedding.ngram_embedding"), (padded, embedding_size // heads))
    channels = streams * width
    convolution = Weight("ple_conv1d.weight", "conv1d.weight", (channels, kernel_size), lambda rows: rows[:, 0])
    weights = [
        matrix("ple_key", "key_proj", channels, embedding_size),
        matrix("ple_value", "value_proj", width, embedding_size),
        *[zero_centered_norm(f"ple_norm_{role}", f"norm_{role}", channels) for role in ("key", "query", "conv")],
        replace(convolution, stored_shape=(channels, 1, kernel_size), always_f32=True),
    ]
    yield from prefixed(f"blk.{layer}", module, weights)


def _eos_token(config: HFConfig) -> int:
    """Returns the token at which n-grams start anew. Of several end tokens, transformers takes the first."""
    given = config.values.get("eos_token_id")
    token = given[0] if isinstance(given, list) and given else given
    if type(token) is not int or not 0 <= token < config.get("vocab_size", int):
        raise config.error(f"n-grams need an eos_token_id in the vocabulary, not {given!r:.60}")
    return token


def _add_hash_lists(writer: GGUFWriter, config: HFConfig, module: str, ngram_size: int, heads: int) -> int:
    """Writes the numbers by which n-grams are hashed, and returns how many rows of the table are in use."""
    lengths = {"layer_multipliers": ngram_size, "head_vocab_sizes": heads, "head_offsets": heads}
    lists = {}
    for key, suffix in zip(lengths, HASH_LISTS, strict=True):
        values = config.values["hash_lists"].get(module + suffix, [])
        if len(values) != lengths[key] or min(values) < 0:
            raise config.error(f"it implies a tensor {module + suffix!r} of {lengths[key]} positive numbers")
        _add_list(writer, f"ple.{key}", values, GGUFValueType.UINT64)
        lists[key] = values
    ends = [offset + size for offset, size in zip(lists["head_offsets"], lists["head_vocab_sizes"], strict=True)]
    return int(max(ends))


def _add_number(writer: GGUFWriter, key: str, value: int) -> None:
    writer.add_uint32(f"{writer.arch}.{key}", value)


def _add_list(writer: GGUFWriter, key: str, values: list[int], type: GGUFValueType) -> None:
    writer.add_key_value(f"{writer.arch}.{key}", values, GGUFValueType.ARRAY, type)
