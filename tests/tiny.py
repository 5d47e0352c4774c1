"""Tiny random checkpoints in the layout of transformers. tests/expected/tiny_logits.npz depends on every number."""

import json

import numpy as np
from safetensors.numpy import save_file

MERGES = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "in g", "Ġ Ġ", "Ċ Ċ", "l l", "ll o", "Ã ©"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, IM_START, IM_END = range(256 + len(MERGES), 256 + len(MERGES) + len(SPECIAL))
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


def write_checkpoint(folder, name):
    """Writes the model `name` into `folder`, which it returns. Models that differ only in RoPE share their weights."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_weights(MODELS[name]), folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "add_bos_token": False,
        "chat_template": CHAT_TEMPLATE,
    }
    for stem, content in [
        ("config", MODELS[name]),
        ("tokenizer", _tokenizer()),
        ("tokenizer_config", tokenizer_config),
    ]:
        (folder / f"{stem}.json").write_text(json.dumps(content, indent=1))
    return folder


def _weights(config):
    rng, weights = np.random.RandomState(0), {}
    family, width, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)

    def linear(name, rows, columns, bias=False, gain=1.0):
        weights[f"{name}.weight"] = rng.normal(0, gain / np.sqrt(columns), (rows, columns))
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.3, rows)

    def norm(name, size, gain=1.0):
        weights[f"{name}.weight"] = gain * rng.uniform(0.5, 1.5, size)

    linear("model.embed_tokens", config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", width)
        # A gain of 2 on the queries makes attention pick a few positions, so that errors in RoPE show.
        for letter, rows, gain in [("q", queries, 2.0), ("k", keys, 1.0), ("v", keys, 1.0)]:
            linear(f"{layer}.self_attn.{letter}_proj", rows, width, attention_bias or family == "qwen2", gain)
            if family == "qwen3" and letter != "v":
                norm(f"{layer}.self_attn.{letter}_norm", head, gain)
        linear(f"{layer}.self_attn.o_proj", width, queries, attention_bias, 0.5)
        norm(f"{layer}.post_attention_layernorm", width)
        linear(f"{layer}.mlp.gate_proj", inner, width, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, width, mlp_bias)
        linear(f"{layer}.mlp.down_proj", width, inner, mlp_bias, 0.5)
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width)
    return {name: values.astype(np.float32) for name, values in weights.items()}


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
