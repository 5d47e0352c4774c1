"""RoPE's frequencies, with linear, Llama 3 and YaRN scaling."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jinfer.models.config import read_size
from jinfer.models.loader import WeightLoader
from jinfer.ops.rope import Rope
from jinfer.options.model import ModelOptions
from jinfer.weights.header import Header


class _Scaling(NamedTuple):
    kind: str
    factor: float
    original: float  # the context that it scales from


def longest_context(header: Header, options: ModelOptions) -> int:
    """Gives the most tokens that a conversation can have: the trained length, or what RoPE scaling stretches it to."""
    kind, factor, original = _read_scaling(header, options)
    trained = read_size(header, "context_length")
    return trained if kind == "none" or factor <= 1 else max(trained, int(original * factor))


def load_rope(source: WeightLoader, options: ModelOptions, interleaved: bool) -> Rope:
    header, config = source.header, source.config
    number = functools.partial(_number, header)
    rotated, base = int(number("dimension_count", config.head_size)), number("freq_base", 10000.0)
    if rotated % 2 or not 0 < rotated <= config.head_size or base <= 1:
        raise header.error(f"RoPE cannot turn {rotated} of {config.head_size} dimensions with the base {base:g}")
    pair = np.arange(rotated // 2)
    frequencies = base ** (-2.0 * pair / rotated)
    if "rope_freqs.weight" in source:  # Llama 3's scaling is stored as divisors
        frequencies /= source.values("rope_freqs.weight", rotated // 2)

    kind, factor, original = _read_scaling(header, options)
    magnitude = number("scaling.attn_factor", 1.0)
    if kind == "yarn":

        def pair_that_turns(times: float) -> float:
            return rotated * math.log(original / (2 * math.pi * times)) / (2 * math.log(base))

        low = max(0, math.floor(pair_that_turns(number("scaling.yarn_beta_fast", 32.0))))
        high = min(rotated - 1, math.ceil(pair_that_turns(number("scaling.yarn_beta_slow", 1.0))))
        ramp = np.clip((pair - low) / max(0.001, high - low), 0, 1)
        frequencies *= 1 - ramp + ramp / factor
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
    elif kind == "linear":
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


def _read_scaling(header: Header, options: ModelOptions) -> _Scaling:
    architecture = header.get("general.architecture", str)
    kind = options.rope_scaling or header.get(f"{architecture}.rope.scaling.type", str, "linear")
    if kind == "none" and options.rope_scale and not options.rope_scaling:
        kind = "linear"
    factor = options.rope_scale or _number(header, "scaling.factor", _number(header, "scale_linear", 1.0))
    # A length that the user has raised is not the one that the model was trained on.
    trained = header.overridden.get(f"{architecture}.context_length", read_size(header, "context_length"))
    return _Scaling(kind, factor, options.yarn_orig_ctx or _number(header, "scaling.original_context_length", trained))


def _number(header: Header, key: str, default: float) -> float:
    """Reads one of RoPE's keys. As in llama.cpp, 0 stands for the default."""
    key = f"{header.get('general.architecture', str)}.rope.{key}"
    value = header.get(key, float, default) or default
    if not 0 < value < math.inf:
        raise header.error(f"{key} is {value}")
    return value
