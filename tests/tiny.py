"""Tiny random checkpoints in the layout of transformers. tests/expected/tiny_logits.npz depends on every number."""

import json

import numpy as np
from safetensors.numpy import save_file

MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "in g", "Ġ Ġ", "Ċ Ċ", "l l", "ll o", "Ã ©"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, IM_START, IM_END = range(256 + len(MERGES), 256 + len(MERGES) + len(SPECIAL))
BOUNDARY = 254
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _config(family, **settings):
    return {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": 288,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "bos_token_id": END_OF_TEXT,
        "eos_token_id": IM_END,
        "torch_dtype": "float32",
    } | settings


_FAMILIES = {
    "llama": _config("llama", rope_theta=1e4, rms_norm_eps=1e-5),
    "qwen2": _config("qwen2", rope_theta=5e4, hidden_size=96, num_attention_heads=6, tie_word_embeddings=True),
    "qwen3": _config("qwen3", rope_theta=1e6, head_dim=32),
}
_SHORT = {"original_max_position_embeddings": 32}
_SCALINGS = {
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _SHORT,
    "yarn": {"factor": 16.0} | _SHORT,
}

MODELS = _FAMILIES | {
    f"{family}-{kind}": config | {"rope_scaling": {"rope_type": kind} | scaling}
    for family, config in _FAMILIES.items()
    for kind, scaling in _SCALINGS.items()
}
MODELS["qwen3-yarn"]["rope_scaling"] |= {"beta_fast": 2.0, "beta_slow": 0.25, "attention_factor": 1.1}
MODELS["llama-bias"] = MODELS["llama"] | {"attention_bias": True, "mlp_bias": True}
MODELS["wide"] = MODELS["qwen3"] | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
MODELS["qwen3moe"] = MODELS["qwen3"] | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


def _hybrid(family, architecture, rotated, **settings):
    # A low base makes every pair turn within a few positions, so that errors in the sections show.
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": rotated, "mrope_section": [3, 3, 2]}
    common = {"num_hidden_layers": 4, "full_attention_interval": 4, "rope_parameters": rope, "head_dim": 64}
    return _config(family, architectures=[architecture], linear_conv_kernel_dim=4, **common | settings)


def _delta_net(key_heads, value_heads, size):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return heads | {"linear_key_head_dim": size, "linear_value_head_dim": size}


def _experts(count, used, width, shared_width):
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": shared_width}
    return {"num_experts": count, "num_experts_per_tok": used} | widths


_DENSE = ("qwen3_5_text", "Qwen3_5ForCausalLM")
_MOE = ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
# With five layers a delta net follows the attention, and the MTP block lies where the interval would put another.
MODELS["qwen35"] = _hybrid(*_DENSE, 0.25, num_hidden_layers=5) | _delta_net(2, 6, 16)
MODELS["qwen35-mtp"] = MODELS["qwen35"] | {"mtp_num_hidden_layers": 1}
MODELS["qwen35moe"] = _hybrid(*_MOE, 0.5, head_dim=32) | _delta_net(2, 4, 32) | _experts(8, 3, 32, 96)
MODELS["qwen35moe-wide"] = _hybrid(*_MOE, 0.25, hidden_size=256) | _delta_net(2, 8, 32) | _experts(4, 2, 256, 256)

# A query reads 3 groups of 4 tokens. The end token, which n-grams do not cross, is one that the stored prompt has.
_INDEXER = {"n_heads": 8, "kv_heads": 1, "head_dim": 32, "budget": 12, "compress_ratio": 4}
_NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
MODELS["qwen4exp"] = (
    _hybrid("qwen4_exp_text", "Qwen4ExpForCausalLM", 0.25, num_hidden_layers=4, full_attention_interval=3)
    | {"output_gate_type": "sigmoid", "hc_count": 3, "hc_lowrank": 32, "eos_token_id": BOUNDARY, "split_ngram_parts": 3}
    | {f"indexer_{key}": value for key, value in _INDEXER.items()}
    | _NGRAMS
    | _delta_net(2, 4, 32)
    | _experts(8, 3, 64, 64)
)


def write_checkpoint(folder, name, **changes):
    """Writes the model `name` into `folder`, which it returns. Models that differ only in RoPE share their weights."""
    folder.mkdir(parents=True, exist_ok=True)
    config = MODELS[name] | changes
    weights = (_hybrid_weights if "linear_num_key_heads" in config else _weights)(config)
    weights = {key: x.astype(np.float32) if x.dtype.kind == "f" else x for key, x in weights.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "add_bos_token": False,
        "chat_template": CHAT_TEMPLATE,
    }
    for stem, content in [
        ("config", config),
        ("tokenizer", _tokenizer()),
        ("tokenizer_config", tokenizer_config),
    ]:
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=1))
    return folder


def _weights(config):
    rng = np.random.RandomState(0)
    weights = {}
    family = config["model_type"]
    width = config["hidden_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries = head * config["num_attention_heads"]
    keys = head * config["num_key_value_heads"]
    attention_bias = config.get("attention_bias", False)
    mlp_bias = config.get("mlp_bias", False)

    def linear(name, rows, columns, bias=False, gain=1.0):
        weights[f"{name}.weight"] = rng.normal(0, gain / np.sqrt(columns), (rows, columns))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, rows)

    def norm(name, size, gain=1.0):
        weights[f"{name}.weight"] = gain * rng.uniform(0.5, 1.5, size)

    def mlp(name, inner):
        linear(f"{name}.gate_proj", inner, width, mlp_bias)
        linear(f"{name}.up_proj", inner, width, mlp_bias)
        linear(f"{name}.down_proj", width, inner, mlp_bias, 0.5)

    linear("model.embed_tokens", config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", width)
        # A gain of 2 on the queries makes attention pick a few positions, so that errors in RoPE show.
        for letter, rows, gain in [("q", queries, 2.0), ("k", keys, 1.0), ("v", keys, 1.0)]:
            linear(f"{layer}.self_attn.{letter}_proj", rows, width, attention_bias or family == "qwen2", gain)
            if family in ("qwen3", "qwen3_moe") and letter != "v":
                norm(f"{layer}.self_attn.{letter}_norm", head, gain)
        linear(f"{layer}.self_attn.o_proj", width, queries, attention_bias, 0.5)
        norm(f"{layer}.post_attention_layernorm", width)
        if "num_experts" in config:
            linear(f"{layer}.mlp.gate", config["num_experts"], width)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            mlp(f"{layer}.mlp", config["intermediate_size"])
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width)
    return weights


def _hybrid_weights(config):
    rng = np.random.RandomState(0)
    weights = {}
    width = config["hidden_size"]
    head = config["head_dim"]
    size = config["linear_key_head_dim"]
    queries = head * config["num_attention_heads"]
    keys = head * config["num_key_value_heads"]
    heads = config["linear_num_value_heads"]
    streams = config.get("hc_count")
    channels = (2 * config["linear_num_key_heads"] + heads) * size

    def linear(name, *shape, gain=1.0, suffix=".weight"):
        weights[name + suffix] = rng.normal(0, gain / np.sqrt(shape[-1]), shape)

    def norm(name, size, gain=1.0, offset=1.0):
        weights[f"{name}.weight"] = gain * rng.uniform(0.5, 1.5, size) - offset

    def attention(name):
        for letter, rows in [("q", 2 * queries), ("k", keys), ("v", keys)]:
            linear(f"{name}.{letter}_proj", rows, width)
        norm(f"{name}.q_norm", head, 2.0)
        norm(f"{name}.k_norm", head)
        linear(f"{name}.o_proj", width, queries)
        if config.get("indexer_n_heads"):
            linear(f"{name}.indexer.index_qk_proj", (config["indexer_n_heads"] + 1) * config["indexer_head_dim"], width)
            for letter in "qk":
                norm(f"{name}.indexer.{letter}_layernorm", config["indexer_head_dim"])

    def gates(name, writes=True):
        norm(f"{name}.hc_norm", streams * width, 2.0)
        linear(f"{name}.input_mix_weight_down", config["hc_lowrank"], streams * width, gain=2.0)
        linear(f"{name}.input_mix_weight_up", streams * width, config["hc_lowrank"])
        if writes:
            linear(f"{name}.block_inject_weight", streams, streams * width)

    def ngrams(name):
        """Adds n-grams. Their heads have the first primes from 50 on, and their products need all of 63 bits."""
        moduli = np.array([53, 59, 61, 67])
        found = config["ple_embed_dim"]
        weights[f"{name}.ple_embedding.layer_multipliers"] = rng.randint(2**62 // 288, size=3, dtype=np.int64) * 2 + 1
        weights[f"{name}.ple_embedding.ngram_heads_vocab_sizes"] = moduli
        weights[f"{name}.ple_embedding.ngram_heads_offsets"] = np.cumsum(moduli) - moduli
        for index, rows in enumerate([86, 86, 84]):
            weights[f"{name}.ple_embedding.ngram_embedding.shard_{index}.weight"] = rng.normal(0, 1, (rows, found // 4))
        linear(f"{name}.key_proj", streams * width, found)
        linear(f"{name}.value_proj", width, found)
        linear(f"{name}.conv1d", streams * width, 1, 4, gain=0.5)
        for role in ("key", "query", "conv"):
            norm(f"{name}.norm_{role}", streams * width)

    def input_norm(name, plain, mixed, writes=True):
        if streams:
            gates(f"{name}.{mixed}", writes)
        else:
            norm(f"{name}.{plain}", width)

    def delta_net(name):
        for part, rows in [("qkv", channels), ("z", heads * size), ("b", heads), ("a", heads)]:
            linear(f"{name}.in_proj_{part}", rows, width)
        linear(f"{name}.conv1d", channels, 1, config["linear_conv_kernel_dim"])
        # The heads forget in 5 to 100 tokens, so that a lost or stale state shows long after.
        weights[f"{name}.A_log"] = rng.permutation(np.log(np.geomspace(0.01, 0.2, heads)))
        weights[f"{name}.dt_bias"] = rng.normal(0, 0.5, heads)
        norm(f"{name}.norm", size, offset=0.0)
        linear(f"{name}.out_proj", width, heads * size, gain=0.5)

    def gated(name, inner):
        linear(f"{name}.gate_proj", inner, width)
        linear(f"{name}.up_proj", inner, width)
        linear(f"{name}.down_proj", width, inner, gain=0.5)

    def moe(name, count, inner):
        linear(f"{name}.gate", count, width)
        linear(f"{name}.experts.gate_up_proj", count, 2 * inner, width, suffix="")
        linear(f"{name}.experts.down_proj", count, width, inner, suffix="")
        linear(f"{name}.shared_expert_gate", 1, width)
        gated(f"{name}.shared_expert", config["shared_expert_intermediate_size"])

    def layer(name, recurrent):
        input_norm(name, "input_layernorm", "attn_hyper_connection")
        if recurrent:
            delta_net(f"{name}.linear_attn")
        else:
            attention(f"{name}.self_attn")
        input_norm(name, "post_attention_layernorm", "mlp_hyper_connection")
        if "num_experts" in config:
            moe(f"{name}.mlp", config["num_experts"], config["moe_intermediate_size"])
        else:
            gated(f"{name}.mlp", config["intermediate_size"])

    linear("model.embed_tokens", config["vocab_size"], width, gain=np.sqrt(width))
    for index in range(config["num_hidden_layers"]):
        layer(f"model.layers.{index}", recurrent=(index + 1) % config["full_attention_interval"])
    input_norm("model", "norm", "hyper_connection_mixer", writes=False)
    linear("lm_head", config["vocab_size"], width)
    for number in config.get("ple_layer_ids", []):
        ngrams(f"model.layers.{number - 1}.ple")
    if config.get("mtp_num_hidden_layers"):
        layer("mtp.layers.0", recurrent=False)
        for name, columns in ({"fc_embedding": width, "fc_hidden": width} if streams else {"fc": 2 * width}).items():
            linear(f"mtp.{name}", width, columns)
        norm("mtp.pre_fc_norm_embedding", width)
        norm("mtp.pre_fc_norm_hidden", (streams or 1) * width)
        input_norm("mtp", "norm", "hyper_connection_mixer", writes=False)
    return weights


def _tokenizer():
    # The id of each single byte is its value.
    stand_ins = iter(range(256, 512))
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    pieces = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    pieces += [merge.replace(" ", "") for merge in MERGES]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": QWEN2_SPLIT}, "behavior": "Isolated", "invert": False}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text} | flags for id, text in enumerate(SPECIAL, END_OF_TEXT)],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
        "post_processor": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {piece: id for id, piece in enumerate(pieces)}, "merges": MERGES},
    }
