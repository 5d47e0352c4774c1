"""Translates a config's rotary embedding into GGUF's keys."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType

from jinfer.hub.checkpoint import HFConfig


def add_rope(
    writer: GGUFWriter, config: HFConfig, head_size: int, *, multimodal: bool = False
) -> dict[str, np.ndarray]:
    """Writes the keys, and returns the tensors that the scaling needs. `multimodal` is Qwen3.5's partial M-RoPE."""
    # Before transformers 5, the scaling had its own object and the rest lay at the top level.
    given = config.get("rope_scaling", dict, {}) or config.get("rope_parameters", dict, {})
    outer = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope = HFConfig(config.path, outer | config.get("rope_parameters", dict, {}) | given)
    if any(isinstance(value, dict) for value in rope.values.values()):
        raise config.error("RoPE settings that differ between layers are not supported")
    if not multimodal and rope.get("partial_rotary_factor", float, 1.0) != 1:
        raise config.error("a partial_rotary_factor other than 1 is not supported")
    theta = rope.get("rope_theta", float, 10000.0)
    context = config.get("max_position_embeddings", int)
    original = rope.get("original_max_position_embeddings", int, context)
    original = config.get("original_max_position_embeddings", int, original)
    writer.add_rope_dimension_count(_add_sections(writer, rope, head_size) if multimodal else head_size)
    writer.add_rope_freq_base(theta)

    match given.get("rope_type") or given.get("type") or "default":
        case "default":
            pass
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope.get("factor", float))
        case "llama3" if not multimodal:
            return {"rope_freqs.weight": _llama3_divisors(rope, theta, head_size, original)}
        case "yarn":
            _add_yarn(writer, rope, rope.get("factor", float, context / original), original)
        case other:
            known = "linear, yarn" if multimodal else "linear, llama3, yarn"
            raise config.error(f"the RoPE scaling {other!r} is not supported; known: {known}")
    return {}


def _add_sections(writer: GGUFWriter, rope: HFConfig, head_size: int) -> int:
    """Writes how many pairs follow the time, the row and the column, and returns the dimensions that rotate."""
    rotated = int(head_size * rope.get("partial_rotary_factor", float, 0.25))
    if not 0 < rotated <= head_size or rotated % 2:
        raise rope.error(f"partial_rotary_factor would rotate {rotated} of a head's {head_size} dimensions")
    sections = rope.get("mrope_section", list, [11, 11, 10])
    # transformers gives the time to a pair that is beyond its section, which GGUF does not.
    least = [len(range(axis, rotated // 2, 3)) for axis in range(3)]
    is_three_integers = [type(section) for section in sections] == [int, int, int]
    if not is_three_integers or not all(low <= section < 2**29 for low, section in zip(least, sections, strict=True)):
        raise rope.error(f"mrope_section should be {least} or more, not {sections!r:.60}")
    writer.add_rope_dimension_sections([*sections, 0])
    return rotated


def _llama3_divisors(rope: HFConfig, theta: float, head_size: int, original: int) -> np.ndarray:
    """Returns the numbers by which Llama 3's scaling divides each frequency."""
    factor = rope.get("factor", float)
    low = rope.get("low_freq_factor", float)
    high = rope.get("high_freq_factor", float)
    if high <= low:
        raise rope.error("high_freq_factor must be above low_freq_factor")
    wavelengths = 2 * math.pi * theta ** (np.arange(0, head_size, 2) / head_size)
    kept = np.clip((original / wavelengths - low) / (high - low), 0, 1)
    return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)


def _add_yarn(writer: GGUFWriter, rope: HFConfig, factor: float, original: int) -> None:
    if factor < 1 or not rope.get("truncate", bool, True):
        raise rope.error("GGUF cannot express YaRN with a factor below 1 or with truncate off")

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(factor)

    wanted = magnitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        wanted = magnitude(rope.get("mscale", float)) / magnitude(rope.get("mscale_all_dim", float))
    writer.add_rope_scaling_type(RopeScalingType.YARN)
    writer.add_rope_scaling_factor(factor)
    writer.add_rope_scaling_orig_ctx_len(original)
    writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast", float, 32.0))
    writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow", float, 1.0))
    # The config's attention_factor replaces YaRN's own magnitude, whereas GGUF's multiplies it.
    writer.add_rope_scaling_attn_factors(rope.get("attention_factor", float, wanted) / magnitude(1))
