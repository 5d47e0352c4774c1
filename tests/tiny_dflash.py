"""Tiny random DFlash drafters, as the `dflash` package names things. tests/expected depends on every number."""

import numpy as np

VOCABULARY = 288
WIDTH = 64
MASK = 280
_FIRST = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "is_causal": False,
    "block_size": 8,
    "mask_token_id": MASK,
    "target_layer_ids": [3, 0, 1],
}
_SECOND = _FIRST | {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 7}
WINDOW = {"use_sliding_window": True, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_SCALES = {"input_embedding_scale": 1.7, "output_multiplier": 1.5, "final_logit_softcapping": 3.0}
# "outputs" is not the package's: such a drafter has its own embedding, and its own head with only so many tokens.
DRAFTERS = {
    "dflash": _FIRST,
    "dflash-causal": _FIRST | WINDOW | _SCALES | {"is_causal": True, "outputs": 100},
    "dflash2": _SECOND,
    "dflash2-windowed": _SECOND | WINDOW | _SCALES | {"outputs": 100},
}


def weights_of(config):
    rng = np.random.RandomState(2)
    weights = {}
    head = config["head_dim"]
    queries = head * config["num_attention_heads"]
    keys = head * config["num_key_value_heads"]

    def linear(name, rows, columns, gain=1.0):
        weights[f"{name}.weight"] = rng.normal(0, gain / np.sqrt(columns), (rows, columns))

    def norm(name, size, gain=1.0):
        weights[f"{name}.weight"] = gain * rng.uniform(0.5, 1.5, size)

    linear("fc", WIDTH, len(config["target_layer_ids"]) * WIDTH)
    norm("hidden_norm", WIDTH)
    norm("norm", WIDTH)
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        norm(f"{layer}.input_layernorm", WIDTH)
        norm(f"{layer}.post_attention_layernorm", WIDTH)
        norm(f"{layer}.self_attn.q_norm", head, 2.0)
        norm(f"{layer}.self_attn.k_norm", head)
        for letter, rows in [("q", queries), ("k", keys), ("v", keys)]:
            linear(f"{layer}.self_attn.{letter}_proj", rows, WIDTH)
        linear(f"{layer}.self_attn.o_proj", WIDTH, queries)
        linear(f"{layer}.mlp.gate_proj", config["intermediate_size"], WIDTH)
        linear(f"{layer}.mlp.up_proj", config["intermediate_size"], WIDTH)
        linear(f"{layer}.mlp.down_proj", WIDTH, config["intermediate_size"], 0.5)
        taps = config.get("conv_kernel_size")
        for block in ("attention", "mlp") if taps else ():
            weights[f"{layer}.{block}_conv.base_kernel"] = rng.normal(0, 0.5, (2, taps, WIDTH))
            linear(f"{layer}.{block}_conv.kernel_projection", 2 * taps * WIDTH // config["conv_group_size"], WIDTH, 0.3)
    rank = config.get("selector_rank")
    if rank:
        linear("candidate_selector.hidden_projection", rank, WIDTH)
        linear("candidate_selector.predecessor_codebook", VOCABULARY, rank, np.sqrt(rank))
        linear("candidate_selector.successor_codebook", VOCABULARY, rank)
    outputs = config.get("outputs")
    if outputs:
        linear("embed_tokens", VOCABULARY, WIDTH, np.sqrt(WIDTH))
        linear("lm_head", outputs, WIDTH)
    weights = {name: values.astype(np.float32) for name, values in weights.items()}
    if outputs:
        weights["d2t"] = rng.permutation(VOCABULARY)[:outputs].astype(np.int64)
    return weights
