"""Stores the output of attention, times any gate."""

from collections.abc import Sequence

import jax

from pallas_kernels.threads.arithmetic import sigmoid
from pallas_kernels.threads.memory import Ref, load_floats, store

MASKED = -1e30  # the score of what a token may not see; an infinity would give NaN in a difference


def store_output(
    out: Ref, gates: Ref, size: int, head: jax.Array, quad: jax.Array, values: Sequence[jax.Array]
) -> None:
    """Stores four numbers of a `head`, which counts through all rows.

    `gates`, if there are any, is [T, heads, 2, size], with the gates second.
    """
    if gates is not None:
        logits = load_floats(gates, head * (size // 2) + quad, 4, skip=size // 4)
        values = [value * sigmoid(gate) for value, gate in zip(values, logits, strict=True)]
    store(out, head * (size // 4) + quad, values)
