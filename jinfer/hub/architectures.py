"""The architectures that can be converted, and the part of a checkpoint that is the language model."""

from collections.abc import Callable, Iterator
from functools import partial

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.qwen3moe import qwen3moe
from jinfer.hub.qwen4exp import qwen4exp
from jinfer.hub.qwen35 import qwen35
from jinfer.hub.transformer import transformer
from jinfer.hub.weights import Weight

# model_type in config.json -> GGUF's name, and the function that writes the keys and lists the tensors.
ARCHITECTURES: dict[str, tuple[str, Callable[[GGUFWriter, HFConfig], Iterator[Weight]]]] = {
    "llama": ("llama", partial(transformer, interleaved=True)),
    "qwen2": ("qwen2", partial(transformer, qkv_bias=True)),
    "qwen3": ("qwen3", partial(transformer, qk_norm=True, head_size=128)),
    "qwen3_moe": ("qwen3moe", qwen3moe),
    "qwen3_5": ("qwen35", qwen35),
    "qwen3_5_moe": ("qwen35moe", partial(qwen35, moe=True)),
    "qwen4_exp": ("qwen4exp", qwen4exp),
}


def text_config(config: HFConfig) -> HFConfig:
    """The language model's settings, which a multimodal config nests. Its model_type is one of ARCHITECTURES."""
    if (kind := config.get("model_type", str).removesuffix("_text")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise config.error(f"cannot convert the architecture {config.values['model_type']!r}; known: {known}")
    inner = {key: value for key, value in config.get("text_config", dict, {}).items() if value is not None}
    text = HFConfig(config.path, config.values | inner)
    if text.values.get("quantization_config"):
        raise config.error("the checkpoint is already quantized; convert the original, or use a GGUF file")
    tied = any(level.get("tie_word_embeddings", bool, False) for level in (config, text))
    return HFConfig(config.path, text.values | {"model_type": kind, "tie_word_embeddings": tied, "text_config": None})
