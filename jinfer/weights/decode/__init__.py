"""The plain-JAX decoders, which define what each format's bytes mean.

Their values equal the `gguf` package's exactly, except that XLA may flush a float32 denormal to zero.
"""

from collections.abc import Callable, Mapping

import jax

from jinfer.weights.decode import codebook, linear
from jinfer.weights.formats import Format

# Each takes uint8 [blocks, block bytes] and gives float32 [blocks, block size].
DECODERS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
    "F32": linear.f32,
    "F16": linear.f16,
    "BF16": linear.bf16,
    "Q1_0": linear.q1_0,
    "Q2_0": linear.q2_0,
    "Q4_0": linear.q4_0,
    "Q4_1": linear.q4_1,
    "Q5_0": linear.q5_0,
    "Q5_1": linear.q5_1,
    "Q8_0": linear.q8_0,
    "Q2_K": linear.q2_k,
    "Q3_K": linear.q3_k,
    "Q4_K": linear.q4_k,
    "Q5_K": linear.q5_k,
    "Q6_K": linear.q6_k,
    "TQ1_0": linear.tq1_0,
    "TQ2_0": linear.tq2_0,
    "MXFP4": codebook.mxfp4,
    "NVFP4": codebook.nvfp4,
    "IQ1_S": codebook.iq1_s,
    "IQ1_M": codebook.iq1_m,
    "IQ2_XXS": codebook.iq2_xxs,
    "IQ2_XS": codebook.iq2_xs,
    "IQ2_S": codebook.iq2_s,
    "IQ3_XXS": codebook.iq3_xxs,
    "IQ3_S": codebook.iq3_s,
    "IQ4_NL": codebook.iq4_nl,
    "IQ4_XS": codebook.iq4_xs,
}


def dequantize(format: Format, data: jax.Array) -> jax.Array:
    """Decodes uint8 [..., bytes of whole blocks] to float32 [..., values]."""
    *leading, size = data.shape
    blocks, rest = divmod(size, format.block_bytes)
    if rest:
        raise ValueError(f"{size} bytes are not whole {format.name} blocks of {format.block_bytes}")
    values = DECODERS[format.name](data.reshape(-1, format.block_bytes))
    return values.reshape(*leading, blocks * format.block_size)
