"""Joins the parts into which a decoding row's context is split. Part p has the row's pages p, p + parts, and so on."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.output import UNSEEN, write_four
from pallas_kernels.attention.pages import PAGE
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import exp2, fma, larger
from pallas_kernels.threads.control import WARP, WARPS, across, fold_ahead, split, warp, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats

HEADS_OF_A_WARP = 8  # a row's parts take no more memory than if each of its warps had so many heads
_AHEAD = 8  # parts that a lane reads at once


class Parts(NamedTuple):
    """Each part's own softmax, before the division."""

    masses: Any  # [rows, heads, parts, 2]: the highest score, and the sum of the weights
    sums: Any  # [rows, heads, parts, size]: of the weighted values

    @classmethod
    def shapes(cls, rows: int, heads: int, parts: int, size: int) -> "Parts":
        return cls(*(jax.ShapeDtypeStruct((rows, heads, parts, width), jnp.float32) for width in (2, size)))


def first_page(firsts: Ref, row: jax.Array) -> Any:
    """The page of the first position that a row sees."""
    return 0 if firsts is None else split(load(firsts, row)[0], PAGE)[0]


def merge(
    found: Parts, gates: jax.Array | None, places: jax.Array, firsts: jax.Array | None, out: Any, target: Target
) -> jax.Array:
    """Fills those leading rows of `out` [T, heads * size] that have a position in `places`, in a fixed order."""
    rows, heads, parts, size = found.sums.shape

    def merge_parts(gates: Ref, places: Ref, firsts: Ref, found: Parts, out: Ref) -> None:
        index, lane = warp()
        head, sixteen = split(index, size // 16)
        slice, within = split(lane, 4)
        quad = 4 * sixteen + within
        row = split(head, heads)[0]
        position = load(places, row, 8)[1]
        start = head * parts
        end = start + jnp.minimum(split(position, PAGE)[0] + 1 - first_page(firsts, row), parts)

        def read_top(place: jax.Array) -> jax.Array:
            return load_floats(found.masses, 2 * place)[0]

        def read_part(place: jax.Array) -> list[jax.Array]:
            return load_floats(found.masses, place, 2) + load_floats(found.sums, place * (size // 4) + quad, 4)

        @when(position >= 0)
        def _() -> None:
            def add_part(state: Any, part: list[jax.Array]) -> Any:
                weight = exp2(part[0] - top)
                return [fma(weight, x, before) for x, before in zip(part[1:], state, strict=True)]

            top = across(larger, fold_ahead(start + lane, end, WARP, _AHEAD, read_top, larger, np.float32(UNSEEN)))
            state = fold_ahead(start + slice, end, 8, _AHEAD, read_part, add_part, [np.float32(0)] * 5)
            mass, *four = (across(operator.add, x, 8, 4) for x in state)
            when(slice == 0)(lambda: write_four(out, gates, size, head, quad, [x / mass for x in four]))

    return launch(merge_parts, rows * heads * size // 16 // WARPS, [gates, places, firsts, found], [out], target)[0]
