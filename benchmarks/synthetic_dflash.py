"""The keys and tensors of Qwen3.8-27B-DFlash2, as third parties report them."""

import gguf

from benchmarks.synthetic_vocabulary import SIZE
from jinfer.hub.weights import Weight

_LAYERS = 5
_WIDTH = 5120
_INNER = 17408
_HEADS = 32
_KV_HEADS = 8
_HEAD = 128
_TAPS = [6, 20, 34, 48, 62]
_KERNEL = 2
_GROUP = 16
_RANK = 256


def describe(type: str) -> tuple[gguf.GGUFWriter, list[tuple[Weight, str]]]:
    writer = gguf.GGUFWriter(None, "dflash")
    writer.add_mask_token_id(248_070)
    for key, value in {
        "block_count": _LAYERS,
        "context_length": 262_144,
        "embedding_length": _WIDTH,
        "feed_forward_length": _INNER,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": _KV_HEADS,
        "attention.key_length": _HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 2048,
        "attention.sliding_window_pattern": [True] * _LAYERS,
        "rope.freq_base": 1e7,
        "rope.dimension_sections": [_HEAD // 2, 0, 0, 0],
        "block_size": 8,
        "target_layers": _TAPS,
        "conv_kernel_size": _KERNEL,
        "conv_group_size": _GROUP,
        "selector_rank": _RANK,
        "selector_top_k": 16,
    }.items():
        writer.add_key_value(f"dflash.{key}", value, gguf.GGUFValueType.get_type(value))

    layer = {
        **{f"{block}_norm.weight": (_WIDTH,) for block in ("attn", "ffn")},
        **{f"{block}_conv_base": (2, _KERNEL, _WIDTH) for block in ("attn", "ffn")},
        **{f"{block}_conv_proj.weight": (2 * _KERNEL * _WIDTH // _GROUP, _WIDTH) for block in ("attn", "ffn")},
        **{f"attn_{x}_norm.weight": (_HEAD,) for x in "qk"},
        **{f"attn_{x}.weight": ((_HEADS if x == "q" else _KV_HEADS) * _HEAD, _WIDTH) for x in "qkv"},
        "attn_output.weight": (_WIDTH, _HEADS * _HEAD),
        **{f"ffn_{x}.weight": (_INNER, _WIDTH) for x in ("gate", "up")},
        "ffn_down.weight": (_WIDTH, _INNER),
    }
    shapes = {
        "fc.weight": (_WIDTH, len(_TAPS) * _WIDTH),
        **{f"{name}.weight": (_WIDTH,) for name in ("enc.output_norm", "output_norm")},
        **{f"blk.{index}.{name}": shape for index in range(_LAYERS) for name, shape in layer.items()},
        **{f"selector_{x}.weight": (SIZE, _RANK) for x in ("predecessor", "successor")},
        "selector_hidden.weight": (_RANK, _WIDTH),
    }
    return writer, [(Weight(name, name, shape), type if len(shape) == 2 else "F32") for name, shape in shapes.items()]
