"""RoPE's frequencies, with linear, Llama 3 and YaRN scaling."""

import math

import numpy as np

from jinfer.models.source import Source
from jinfer.ops.rope import Rope
from jinfer.options.model import ModelOptions


def load_rope(source: Source, options: ModelOptions, interleaved: bool) -> Rope:
    header, config = source.header, source.config

    def number(key: str, default: float) -> float:
        """As in llama.cpp, 0 stands for the default."""
        value = header.get(f"{config.architecture}.rope.{key}", float, default) or default
        if not 0 < value < math.inf:
            raise header.error(f"{config.architecture}.rope.{key} is {value}")
        return value

    rotated, base = int(number("dimension_count", config.head_size)), number("freq_base", 10000.0)
    if rotated % 2 or not 0 < rotated <= config.head_size or base <= 1:
        raise header.error(f"RoPE cannot turn {rotated} of {config.head_size} dimensions with the base {base:g}")
    pair = np.arange(rotated // 2)
    frequencies = base ** (-2.0 * pair / rotated)
    if "rope_freqs.weight" in source:  # Llama 3's scaling is stored as divisors
        frequencies /= source.values("rope_freqs.weight", rotated // 2)

    kind = options.rope_scaling or header.get(f"{config.architecture}.rope.scaling.type", str, "linear")
    factor = options.rope_scale or number("scaling.factor", number("scale_linear", 1.0))
    magnitude = number("scaling.attn_factor", 1.0)
    if kind == "yarn":
        original = options.yarn_orig_ctx or number("scaling.original_context_length", config.context_length)

        def pair_that_turns(times: float) -> float:
            return rotated * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

        low = max(0, math.floor(pair_that_turns(number("scaling.yarn_beta_fast", 32.0))))
        high = min(rotated - 1, math.ceil(pair_that_turns(number("scaling.yarn_beta_slow", 1.0))))
        ramp = np.clip((pair - low) / max(0.001, high - low), 0, 1)
        frequencies *= 1 - ramp + ramp / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    elif kind == "linear" or (kind == "none" and options.rope_scale and not options.rope_scaling):
        frequencies /= factor
    elif kind != "none":
        raise header.error(f"RoPE scaling {kind!r} is not supported, only none, linear and yarn")

    # M-RoPE: pairs take turns among time, row and column, for as long as each one's section lasts.
    sections = header.get(f"{config.architecture}.rope.dimension_sections", np.ndarray, np.zeros(3, int))
    if len(sections) < 3:
        raise header.error(f"{config.architecture}.rope.dimension_sections has fewer than three numbers")
    axes = np.where(pair // 3 < sections[pair % 3], pair % 3, 0)
    return Rope(
        source.array(frequencies.astype(np.float32)), source.array(axes.astype(np.int32)), magnitude, interleaved
    )
