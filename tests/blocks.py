"""Random weights in every format."""

import numpy as np

from jinfer.weights.formats import BY_NAME

# The bytes at which a block has F16 scales, and the largest magnitude that it decodes to when they are 1.
F16_SCALES = {
    "Q1_0": ([0], 1),
    "Q2_0": ([0], 2),
    "Q4_0": ([0], 8),
    "Q4_1": ([0, 2], 16),
    "Q5_0": ([0], 16),
    "Q5_1": ([0, 2], 32),
    "Q8_0": ([0], 128),
    "Q2_K": ([80, 82], 15 * 4),
    "Q3_K": ([108], 32 * 4),
    "Q4_K": ([0, 2], 63 * 16),
    "Q5_K": ([0, 2], 63 * 32),
    "Q6_K": ([208], 128 * 32),
    "TQ1_0": ([52], 1),
    "TQ2_0": ([64], 2),
    "IQ1_S": ([0], 17),
    "IQ1_M": ([None], 17),
    "IQ2_XXS": ([0], 167),
    "IQ2_XS": ([0], 167),
    "IQ2_S": ([0], 167),
    "IQ3_XXS": ([0], 481),
    "IQ3_S": ([0], 31 * 15),
    "IQ4_NL": ([0], 127),
    "IQ4_XS": ([0], 32 * 127),
}


def random_blocks(format_name, rows, columns, seed=0):
    """uint8 [rows, row bytes]. Floats are standard normal. Blocks are random but for scales that keep |value| <= 2."""
    format = BY_NAME[format_name]
    rng = np.random.default_rng(seed)
    assert columns % format.block_size == 0
    if format.block_size == 1:
        values = rng.standard_normal((rows, columns), np.float32)
        if format_name == "BF16":
            return (values.view("<u4") >> 16).astype("<u2").view(np.uint8)
        return values.astype({"F32": "<f4", "F16": "<f2"}[format_name]).view(np.uint8)

    count = rows * columns // format.block_size
    blocks = rng.integers(256, size=(count, format.block_bytes), dtype=np.uint8)
    if format_name == "MXFP4":
        blocks[:, 0] = rng.integers(120, 126, count)
    elif format_name == "NVFP4":
        blocks[:, :4] = rng.integers(0x2A, size=(count, 4))
    else:
        positions, peak = F16_SCALES[format_name]
        for position in positions:
            set_scales(blocks, position, rng.uniform(-2, 2, count) / peak)
    return blocks.reshape(rows, format.size(columns))


def set_scales(blocks, position, scales):
    """Writes an F16 into each block. The position None stands for the four scattered nibbles of IQ1_M."""
    bits = scales.astype("<f2").view("<u2")[:, None]
    if position is None:
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
    else:
        blocks[:, position : position + 2] = bits.view(np.uint8)
