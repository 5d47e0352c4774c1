"""Matrix products on the tensor cores, whose operands are spread over a warp.

With g, t = divmod(lane, 4), a lane has columns 2t and 2t + 1 of c [16, 8], in row g and then in row g + 8. The terms
of a sum come in runs of four words, of which the lane has word t. For each run, a has that word of rows g and g + 8,
and b has that of column g.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import HALVES, parts_of
from pallas_kernels.threads.instruction import Instruction, register_lists

_OPERANDS = HALVES | {"s8": np.int8}

Registers = Sequence[Any]


def mma(c: Registers, a: Registers, b: Registers, target: Target, type: str = "f16") -> list[jax.Array]:
    """c + a @ b, over one or two runs of terms. Products of signed bytes, "s8", are summed in int32, others in F32."""
    if not target.is_turing:
        return list(_instruction(2, len(b), type).apply(*a, *b, *c))
    for run, word in enumerate(b):
        upper, lower = a[2 * run : 2 * run + 2]
        if type == "s8":
            eight_rows = _instruction(1, 1, type)
            c = [*eight_rows.apply(upper, word, *c[:2]), *eight_rows.apply(lower, word, *c[2:])]
        else:
            c = _instruction(2, 1, type).apply(upper, lower, word, *c)
    return list(c)


@functools.cache
def _instruction(eights: int, runs: int, type: str) -> Instruction:
    """The form for so many `eights` of rows, and `runs` of terms."""
    terms = 16 // np.dtype(_OPERANDS[type]).itemsize  # of a run
    a_count = eights * runs

    def meaning(*registers: np.ndarray) -> list[np.ndarray]:
        tiles = [parts_of(x, _OPERANDS[type]).reshape(-1, 8, terms) for x in registers[: a_count + runs]]
        a = np.block([tiles[eight:a_count:eights] for eight in range(eights)])
        product = a @ np.block(tiles[a_count:]).mT
        starts = registers[a_count + runs :]
        return [c + product[:, 8 * (i // 2) :][:, :8, i % 2 :: 2].ravel() for i, c in enumerate(starts)]

    sums, dtype = ("s32", np.int32) if type == "s8" else ("f32", np.float32)
    operands = register_lists(2 * eights, a_count, runs, 2 * eights)
    ptx = f"mma.sync.aligned.m{8 * eights}n8k{terms * runs}.row.col.{sums}.{type}.{type}.{sums} {operands};"
    return Instruction(ptx, (dtype,) * 2 * eights, meaning, collective=True)
