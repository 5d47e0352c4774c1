"""Lists the architectures that can be converted, and finds the language model's part of a config."""

from collections.abc import Callable, Iterator
from functools import partial

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.converters import llama, qwen2, qwen3, qwen3moe, qwen4exp, qwen35
from jinfer.hub.weights import Weight

Converter = Callable[[GGUFWriter, HFConfig], Iterator[Weight]]

# By the model_type in config.json: the architecture's name in GGUF, and its converter.
ARCHITECTURES: dict[str, tuple[str, Converter]] = {
    "llama": ("llama", llama.convert),
    "qwen2": ("qwen2", qwen2.convert),
    "qwen3": ("qwen3", qwen3.convert),
    "qwen3_moe": ("qwen3moe", qwen3moe.convert),
    "qwen3_5": ("qwen35", qwen35.convert),
    "qwen3_5_moe": ("qwen35moe", partial(qwen35.convert, moe=True)),
    "qwen4_exp": ("qwen4exp", qwen4exp.convert),
}


def text_config(config: HFConfig) -> HFConfig:
    """Returns the language model's settings, which a multimodal config nests. Its model_type is in ARCHITECTURES."""
    kind = config.get("model_type", str).removesuffix("_text")
    if kind not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise config.error(f"cannot convert the architecture {config.values['model_type']!r}; known: {known}")
    inner = {key: value for key, value in config.get("text_config", dict, {}).items() if value is not None}
    text = HFConfig(config.path, config.values | inner)
    if text.values.get("quantization_config"):
        raise config.error("the checkpoint is already quantized; convert the original, or use a GGUF file")
    tied = any(level.get("tie_word_embeddings", bool, False) for level in (config, text))
    return HFConfig(config.path, text.values | {"model_type": kind, "tie_word_embeddings": tied, "text_config": None})
