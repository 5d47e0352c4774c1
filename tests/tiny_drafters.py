"""Tiny targets, and drafters of every kind that are right about them part of the time.

The bytes lie on a circle, and the embedding of the next one is a fixed rotation of this one's. The head favours that
next byte, with two others close behind. A target's layers are random, and move the residual enough to choose another
about a quarter of the time. No other token is likely, so replies do not end by themselves.
"""

import functools
import re

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from jinfer.hub.convert import convert
from tests import tiny, tiny_dflash
from tests.edit import edited

# By name: the model in `tiny.MODELS`, how strong its layers are, and changes to its config.
_MTP = {"mtp_num_hidden_layers": 1}
_ENDING = {"eos_token_id": tiny.IM_END}
_MODELS = {
    "dense": ("qwen3", 0.75, {}),
    "hybrid": ("qwen35", 0.4, {}),
    "moe": ("qwen35moe", 0.42, {}),
    "hybrid-mtp": ("qwen35", 0.4, _MTP),
    "moe-mtp": ("qwen35moe", 0.42, _MTP),
    "streams": ("qwen4exp", 0.3, _ENDING),
    "streams-mtp": ("qwen4exp", 0.3, _ENDING | _MTP),
    "small-dense": ("qwen3", 0.2, {"num_hidden_layers": 1, "num_key_value_heads": 1}),
    "small-hybrid": ("qwen35", 0.15, {"num_hidden_layers": 2, "full_attention_interval": 2}),
}
_SIDECARS = {f"{target}-{kind}" for target in ("hybrid", "moe", "streams") for kind in ("sidecar", "borrower")}
NAMES = [*_MODELS, *sorted(_SIDECARS), "dflash", "dflash2"]
_WIDTH = 64
_PAIRS = 31
_STRIDE = 101
_ONE = 62  # the dimension of the residual that is constant
_MASKED = 63  # and the one that marks the mask token


def files_in(folder):
    """Gives a function from one of NAMES and a tensor type to a file, which it writes at first use."""

    @functools.cache
    def make(name, type="f32"):
        out = folder / f"{name}-{type}.gguf"
        if name in _SIDECARS:
            target, kind = name.split("-")
            return write_sidecar(make(f"{target}-mtp", type), out, borrows=kind == "borrower")
        if name in _MODELS:
            return write_model(out, type, *_MODELS[name])
        config = tiny_dflash.DRAFTERS[name] | {"target_layer_ids": [0, 1]}
        config |= tiny_dflash.WINDOW | {"layer_types": ["sliding_attention"] * 2} if name == "dflash2" else {}
        return write_dflash(make("dense"), out, config, _accurate_dflash(config), type)

    return make


def write_sidecar(source, out, borrows=False):
    """Writes the MTP block of `source`, with its embedding and head unless it `borrows` them."""
    names = [tensor.name for tensor in gguf.GGUFReader(source).tensors]
    block = next(name for name in names if ".nextn." in name).split("nextn")[0]
    kept = (block,) if borrows else (block, "token_embd", "output")
    return edited(source, out, tensors={name: None for name in names if not name.startswith(kept)})


_DFLASH_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
} | {key: key for key in ("block_size", "final_logit_softcapping")}
_DFLASH_KEYS |= {key: key for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")}
_DFLASH_NAMES = {
    r"^layers": "blk",
    r"^hidden_norm": "enc.output_norm",
    r"^norm": "output_norm",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(.)(_proj|(_norm))": r"attn_\1\3",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"attention_conv": "attn_conv",
    r"mlp_conv": "ffn_conv",
    r"\.base_kernel": "_base",
    r"\.kernel_projection": "_proj",
    r"candidate_selector\.(\w+)_\w+": r"selector_\1",
    r"embed_tokens": "token_embd",
    r"lm_head": "output",
}


def write_dflash(target, out, config, weights, type="f32"):
    """Writes a drafter that is given in the terms of `tiny_dflash`, with the tokenizer of the file `target`."""
    metadata = {key: config[name] for name, key in _DFLASH_KEYS.items() if name in config}
    metadata["rope.freq_base"] = config["rope_parameters"]["rope_theta"]
    metadata["target_layers"] = [index + 1 for index in config["target_layer_ids"]]
    if config["is_causal"]:
        metadata["attention.causal"] = True
    if "layer_types" in config:
        metadata["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config["layer_types"]]
    metadata = {f"dflash.{key}": value for key, value in metadata.items()}
    metadata |= {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": config["mask_token_id"]}

    reader = gguf.GGUFReader(target)
    kind = gguf.GGMLQuantizationType[type.upper()]
    foreign = [key for key in reader.fields if not key.startswith(("tokenizer.", "GGUF."))]
    tensors = dict.fromkeys(tensor.name for tensor in reader.tensors)
    for name, values in weights.items():
        for pattern, replacement in _DFLASH_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = (gguf.quantize(values, kind), kind) if values.ndim == 2 else values
    return edited(target, out, dict.fromkeys(foreign) | metadata, tensors)


def _rotation(steps):
    """Gives a matrix that moves the embedding of a byte so many steps on, and drops the last two dimensions."""
    angles = 2 * np.pi * steps * np.random.RandomState(3).permutation(np.arange(1, 128))[:_PAIRS] / 256
    cos = np.diag(np.cos(angles))
    sin = np.diag(np.sin(angles))
    return np.pad(np.block([[cos, -sin], [sin, cos]]), (0, 2))


@functools.cache
def _embedding_and_head():
    """Gives the embedding and the LM head."""
    circle = np.stack([_rotation(step) @ np.ones(_WIDTH) for step in range(256)])
    embedding = np.random.RandomState(4).normal(0, 1, (288, _WIDTH))
    head = np.zeros((288, _WIDTH))
    embedding[np.arange(256) * _STRIDE % 256] = circle
    embedding[tiny_dflash.MASK] = 0
    embedding[:, _ONE] = 2
    embedding[:, _MASKED] = 0
    embedding[tiny_dflash.MASK, _MASKED] = np.sqrt(_WIDTH - 4)
    for steps, weight in [(1, 1.0), (38, 0.85), (151, 0.8)]:
        head[np.arange(256) * _STRIDE % 256] += 0.22 * weight * np.roll(circle, steps, axis=0)
    return embedding, head


def write_model(out, type, name, strength, changes):
    folder = tiny.write_checkpoint(out.with_suffix(""), name, **changes)
    weights = load_file(folder / "model.safetensors")
    unit = 1.0 if name == "qwen3" else 0.0  # Qwen3.5 adds the 1
    for key, values in weights.items():
        if re.search(r"\.(o|out|down|value)_proj|ple\.conv1d", key):
            values *= 0.2 if key.startswith("mtp") else strength
        elif re.fullmatch(r"(model|mtp)\.norm\.weight|mtp\.pre_fc_norm_embedding\.weight", key):
            values[:] = unit
        elif key == "mtp.fc.weight":
            values[:] = 0.15 * values + np.eye(_WIDTH, 2 * _WIDTH)
        elif key.startswith("mtp.fc_"):
            values[:] = 0.1 * values + np.eye(_WIDTH) * ("embedding" in key)
        elif "hyper_connection_mixer" in key:  # its gates are near a half
            values[:] = 1 if "hc_norm" in key else 0.1 * values
    weights["model.embed_tokens.weight"][:], weights["lm_head.weight"][:] = _embedding_and_head()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    convert(folder, out, type)
    return out


def _accurate_dflash(config):
    """Gives weights that often draft the right token.

    In the first layer, head j looks j + 1 rows back, and turns what it finds by j steps. The rest is noise.
    """
    weights = tiny_dflash.weights_of(config)
    heads = config["num_attention_heads"]
    size = config["head_dim"]
    for key, values in weights.items():
        values *= 0.1 if re.search(r"(o|down)_proj|^fc|_conv|successor", key) else 1
        if key.endswith("base_kernel"):
            values[:, 0] += 1
    weights["fc.weight"] += np.eye(_WIDTH, 2 * _WIDTH)
    frequencies = config["rope_parameters"]["rope_theta"] ** (-2 * np.arange(size // 2) / size)

    def behind(rows):
        """Makes a head that depends on nothing, turned so that RoPE brings it to rest so many rows back."""
        return np.outer(np.r_[np.cos(rows * frequencies), -np.sin(rows * frequencies)], np.eye(_WIDTH)[_ONE])

    first = {
        "input_layernorm": 1,
        "self_attn.q_norm": 20,
        "self_attn.k_norm": 1,
        "self_attn.q_proj": np.vstack([behind(head + 1) for head in range(heads)]),
        "self_attn.k_proj": np.vstack([behind(0)] * config["num_key_value_heads"]),
        "self_attn.v_proj": np.vstack([np.eye(_WIDTH)] * config["num_key_value_heads"]),
        "self_attn.o_proj": np.hstack([3 * _rotation(head) for head in range(heads)]),
    }
    for key, values in ({f"layers.0.{key}": first[key] for key in first} | {"norm": 1, "hidden_norm": 0.15}).items():
        weights[f"{key}.weight"][:] = values
    return weights
