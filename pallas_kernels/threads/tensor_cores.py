"""Matrix products on the tensor cores, whose operands are spread over a warp.

With g, t = divmod(lane, 4), a lane has columns 2t and 2t + 1 of c [16, 8], in row g and then in row g + 8. The terms
of a sum come in runs of four words, of which the lane has word t. For each run, a has that word of rows g and g + 8,
and b has that of column g.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.instruction import Instruction
from pallas_kernels.threads.opcodes import Opcode

Registers = Sequence[Any]


def mma(c: Registers, a: Registers, b: Registers, target: Target, type: str = "f16") -> list[jax.Array]:
    """Computes c + a @ b over one or two runs of terms. Signed bytes, "s8", are summed in int32, and others in F32."""
    if not target.is_turing:
        return _mma(c, a, b, type)
    # Turing takes one run at a time, and only eight rows of bytes.
    for run, b_word in enumerate(b):
        upper, lower = a[2 * run : 2 * run + 2]
        if type == "s8":
            c = _mma(c[:2], [upper], [b_word], type) + _mma(c[2:], [lower], [b_word], type)
        else:
            c = _mma(c, [upper, lower], [b_word], type)
    return list(c)


def _mma(c: Registers, a: Registers, b: Registers, type: str) -> list[jax.Array]:
    sum_type = np.int32 if type == "s8" else np.float32
    row_tiles = len(c) // 2  # of eight rows
    return list(Instruction(Opcode.MMA, (sum_type,) * len(c), (row_tiles, len(b), type)).apply(*a, *b, *c))
