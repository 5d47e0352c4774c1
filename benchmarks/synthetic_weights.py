"""Random weights under which a model's activations keep a sane size."""

import functools
import math
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import gguf
import numpy as np

from jinfer.hub.weights import EMBEDDING, Weight
from jinfer.models.config import TABLE
from jinfer.weights.formats import BY_NAME
from tests.blocks import F16_SCALES, random_blocks, set_scales

# What a block adds to the stream, against an embedding of 1. The mixers' output is partly the same for every token,
# so a larger gain would send most tokens to the same experts.
BRANCH_GAIN = 0.2
POOL = 1 << 14  # the fewest blocks that a tensor repeats
# The types that subtract a minimum are centred when its scale is this multiple of the other.
_MEAN_QUANT = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def random_tensor(weight: Weight, type: str, seed: int, tied: bool) -> Iterator[np.ndarray]:
    """The tensor's data, in pieces."""
    if type in ("F32", "BF16"):
        values = _floats(weight, np.random.default_rng(seed), tied).astype(np.float32)
        yield gguf.quantize(values, gguf.GGMLQuantizationType[type])
        return
    # With a pool of at least `rows` blocks and no factor in common with a row, no two rows start at the same block.
    rows = weight.shape[-2]
    per_row = weight.shape[-1] // BY_NAME[type].block_size
    size = next(size for size in count(max(min(rows, 1 << 20), POOL)) if math.gcd(size, rows * per_row) == 1)
    pool = _blocks(type, size, _deviation(weight) / _unit_deviation(type), seed)
    for left in range(math.prod(weight.shape[:-1]) * per_row, 0, -size):
        yield pool[:left]


def _deviation(weight: Weight) -> float:
    if weight.name in (EMBEDDING, TABLE):
        return 1
    return (
        BRANCH_GAIN if re.search("ffn_down|ssm_out|attn_output|ple_value|ple_conv", weight.name) else 1
    ) / math.sqrt(weight.shape[-1])


def _floats(weight: Weight, rng: np.random.Generator, tied: bool) -> np.ndarray:
    if weight.name.endswith(("output_norm.weight", "shared_head_norm.weight")):
        # Without the signs, a tied head would always predict the token it was given.
        return rng.choice([-2, 2], weight.shape) / (math.sqrt(weight.shape[0]) if tied else 1)
    if re.search(r"norm\w*\.weight", weight.name):
        return rng.uniform(0.8, 1.2, weight.shape)
    if weight.name.endswith("ssm_a"):
        return -(10 ** rng.uniform(-2.5, -0.5, weight.shape))
    return rng.normal(0, _deviation(weight), weight.shape)


def _blocks(type: str, size: int, scale: float, seed: int) -> np.ndarray:
    blocks = random_blocks(type, size, BY_NAME[type].block_size, seed)
    # Random signs centre the types whose values are lopsided.
    rng = np.random.default_rng([seed, 1])
    scales = scale * rng.uniform(0.75, 1.25, size) * rng.choice([-1, 1], size)
    positions: Any = F16_SCALES[type][0]
    set_scales(blocks, positions[0], scales)
    if type in _MEAN_QUANT:
        set_scales(blocks, positions[1], scales * _MEAN_QUANT[type])
        _copy_scales_to_minimums(blocks, type)
    elif type == "Q5_1":  # which adds its offset
        set_scales(blocks, positions[1], scales * -15.5)
    return blocks


def _copy_scales_to_minimums(blocks: np.ndarray, type: str) -> None:
    """Centres each sub-block. Otherwise the offsets of an embedding and of a matrix add up in their product."""
    nibbles = blocks[:, :16] if type == "Q2_K" else blocks[:, 12:16]
    nibbles[:] = (nibbles & 15) * 0x11
    if type != "Q2_K":
        blocks[:, 8:12] = blocks[:, 4:8]


@functools.cache
def _unit_deviation(type: str) -> float:
    return float(gguf.dequantize(_blocks(type, 512, 1, 0), gguf.GGMLQuantizationType[type]).std())
