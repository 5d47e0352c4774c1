"""What a checkpoint of Qwen3.8-Flash-Next holds beyond those of the Qwen3.5 family, and what GGUF calls it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gguf import GGUFValueType, GGUFWriter

from jinfer.hub.checkpoint import HASH_LISTS, HFConfig
from jinfer.hub.qwen35 import Hybrid, inside, matrix, norm
from jinfer.hub.weights import Shards, Weight
from jinfer.models.config import TABLE


def qwen4exp(writer: GGUFWriter, config: HFConfig) -> Iterator[Weight]:
    if (gate := config.get("output_gate_type", str, "silu")) != "sigmoid":
        raise config.error(f"GGUF cannot express the output_gate_type {gate!r} in this architecture, only sigmoid")
    if not config.get("norm_topk_prob", bool, True):
        raise config.error("GGUF cannot express experts without norm_topk_prob in this architecture")
    model = Hybrid(writer, config, moe=True)
    width, blocks = model.width, len(model.recurrent)
    streams, rank = config.get("hc_count", int, 4), config.get("hc_lowrank", int, 320)
    _add(writer, {"hyper_connection.count": streams, "hyper_connection.low_rank": rank})

    def gates(name: str, module: str, writes: bool = True) -> list[Weight]:
        return [
            norm(f"{name}_norm", f"{module}.hc_norm", streams * width),
            matrix(f"{name}_down", f"{module}.input_mix_weight_down", rank, streams * width),
            matrix(f"{name}_up", f"{module}.input_mix_weight_up", streams * width, rank),
            *[_exact(matrix(f"{name}_inject", f"{module}.block_inject_weight", streams, streams * width))] * writes,
        ]

    attention = model.attention + _indexer(writer, config, width, [*model.recurrent, *[False] * model.mtp])
    before, between = gates("hc_attn", "attn_hyper_connection"), gates("hc_ffn", "mlp_hyper_connection")

    def block(index: int, module: str, mixer: list[Weight]) -> Iterator[Weight]:
        return inside(f"blk.{index}", module, [*before, *mixer, *between, *model.feed_forward])

    yield model.embedding
    yield from _ngrams(writer, config, width, streams, model.recurrent)
    for i, recurrent in enumerate(model.recurrent):
        yield from block(i, f"model.layers.{i}", model.delta_net if recurrent else attention)
    if model.mtp:
        yield from block(blocks, "mtp.layers.0", attention)
        yield Weight(
            f"blk.{blocks}.nextn.eh_proj.weight",
            ("mtp.fc_embedding.weight", "mtp.fc_hidden.weight"),
            (width, 2 * width),
        )
        norms = [norm("enorm", "pre_fc_norm_embedding", width), norm("hnorm", "pre_fc_norm_hidden", streams * width)]
        yield from inside(f"blk.{blocks}.nextn", "mtp", norms + gates("hc_head", "hyper_connection_mixer", False))
    yield from gates("output_hc", "model.hyper_connection_mixer", writes=False)
    yield model.head


def _indexer(writer: GGUFWriter, config: HFConfig, width: int, recurrent: Sequence[bool]) -> list[Weight]:
    if config.values.get("indexer_n_heads") is None:
        return []
    heads, size, budget, group = (
        config.get(f"indexer_{key}", int) for key in ("n_heads", "head_dim", "budget", "compress_ratio")
    )
    if config.get("indexer_kv_heads", int, 1) != 1:
        raise config.error("an indexer with more than one key head is not supported")
    sizes = {"head_count": heads, "key_length": size, "top_k": budget}
    _add(writer, {f"attention.indexer.{key}": value for key, value in sizes.items()})
    _add_list(writer, "attention.compress_ratios", [0 if each else group for each in recurrent], GGUFValueType.UINT32)
    both, queries = "self_attn.indexer.index_qk_proj.weight", heads * size
    return [
        Weight("indexer.q_proj.weight", both, (queries, width), lambda rows: rows[:queries], (queries + size, width)),
        Weight("indexer.k_proj.weight", both, (size, width), lambda rows: rows[queries:], (queries + size, width)),
        *[norm(f"indexer.{x}_norm", f"self_attn.indexer.{x}_layernorm", size) for x in "qk"],
    ]


def _ngrams(
    writer: GGUFWriter, config: HFConfig, width: int, streams: int, recurrent: Sequence[bool]
) -> Iterator[Weight]:
    if not (layers := config.get("ple_layer_ids", list, [])):
        return
    if layers not in ([i + 1] for i, each in enumerate(recurrent) if each):
        raise config.error(f"ple_layer_ids is {layers!r:.60}, but GGUF can express only one delta-net layer")
    layer, order, each = layers[0] - 1, config.get("ngram_size", int, 3), config.get("heads_per_ngram", int, 8)
    found, taps = config.get("ple_embed_dim", int, width), config.get("ple_conv_kernel_size", int, 4)
    if not (heads := (order - 1) * each) or found % heads:
        raise config.error(f"ple_embed_dim is {found}, which does not divide among {heads} heads of n-grams")
    _add_list(writer, "ple.layers", [layer], GGUFValueType.UINT32)
    _add(writer, {"ple.ngram_size": order, "ple.heads_per_ngram": each, "ple.conv_kernel": taps})
    _add(writer, {"embedding_length_per_layer_input": found // heads, "ple.eos_token_id": _boundary(config)})
    if config.values.get("image_token_id") is not None:
        _add(writer, {"ple.image_token_id": config.get("image_token_id", int)})

    module = f"model.layers.{layer}.ple"
    if "hash_lists" in config.values:  # they are among the weights, which may not have been downloaded yet
        rows = _add_hashes(writer, config, f"{module}.ple_embedding", order, heads)
        padded = rows + -rows % config.get("make_ngram_vocab_size_divisible_by", int, 128)
        yield Weight(TABLE, Shards(f"{module}.ple_embedding.ngram_embedding"), (padded, found // heads))
    convolution = Weight("ple_conv1d.weight", "conv1d.weight", (streams * width, taps), lambda rows: rows[:, 0])
    weights = [
        matrix("ple_key", "key_proj", streams * width, found),
        matrix("ple_value", "value_proj", width, found),
        *[norm(f"ple_norm_{role}", f"norm_{role}", streams * width) for role in ("key", "query", "conv")],
        _exact(replace(convolution, stored_shape=(streams * width, 1, taps))),
    ]
    yield from inside(f"blk.{layer}", module, weights)


def _boundary(config: HFConfig) -> int:
    """Of several end tokens, transformers takes the first."""
    given = config.values.get("eos_token_id")
    token = given[0] if isinstance(given, list) and given else given
    if type(token) is not int or not 0 <= token < config.get("vocab_size", int):
        raise config.error(f"n-grams need an eos_token_id in the vocabulary, not {given!r:.60}")
    return token


def _add_hashes(writer: GGUFWriter, config: HFConfig, module: str, order: int, heads: int) -> int:
    """Gives the rows of the table that are in use."""
    keys, lists = ("layer_multipliers", "head_vocab_sizes", "head_offsets"), []
    for key, suffix, length in zip(keys, HASH_LISTS, (order, heads, heads), strict=True):
        lists.append(values := config.values["hash_lists"].get(module + suffix, []))
        if len(values) != length or min(values) < 0:
            raise config.error(f"it implies a tensor {module + suffix!r} of {length} positive numbers")
        _add_list(writer, f"ple.{key}", values, GGUFValueType.UINT64)
    return int(max(size + offset for size, offset in zip(*lists[1:], strict=True)))


def _exact(weight: Weight) -> Weight:
    return replace(weight, always_f32=True)


def _add(writer: GGUFWriter, values: dict[str, int]) -> None:
    for key, value in values.items():
        writer.add_uint32(f"{writer.arch}.{key}", value)


def _add_list(writer: GGUFWriter, key: str, values: list[int], type: GGUFValueType) -> None:
    writer.add_key_value(f"{writer.arch}.{key}", values, GGUFValueType.ARRAY, type)
