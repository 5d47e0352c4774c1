"""Merges the parts into which a decoding row's context is split. Part p has the pages p, p + parts, and so on."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.output import MASKED, store_output
from pallas_kernels.attention.pages import PAGE
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import exp2, fma, maximum
from pallas_kernels.threads.control import div_mod, prefetching_loop, warp_in_grid, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_float, load_floats, load_int
from pallas_kernels.threads.opcodes import WARP, WARPS

HEADS_OF_A_WARP = 8  # a row's parts take no more memory than if each of its warps had so many heads
_AHEAD = 8  # parts that a lane reads at once


class Partials(NamedTuple):
    """Each part's own softmax, before the division."""

    statistics: Any  # [rows, heads, parts, 2]: the highest score, and the sum of the weights
    sums: Any  # [rows, heads, parts, size]: of the weighted values

    @classmethod
    def shapes(cls, rows: int, heads: int, parts: int, size: int) -> "Partials":
        return cls(*(jax.ShapeDtypeStruct((rows, heads, parts, width), jnp.float32) for width in (2, size)))


def first_page(firsts: Ref, row: jax.Array) -> Any:
    """Returns the page of the first position that a row sees."""
    return 0 if firsts is None else div_mod(load_int(firsts, row), PAGE)[0]


def merge(
    partials: Partials,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array | None,
    out: Any,
    target: Target,
) -> jax.Array:
    """Fills those leading rows of `out` [T, heads * size] that have a position in `locations`, in a fixed order."""
    rows, heads, parts, size = partials.sums.shape

    def merge_parts(gates: Ref, locations: Ref, firsts: Ref, partials: Partials, out: Ref) -> None:
        warp, lane = warp_in_grid()
        head, sixteen = div_mod(warp, size // 16)
        slice, quad_in_16 = div_mod(lane, 4)
        quad = 4 * sixteen + quad_in_16
        row = div_mod(head, heads)[0]
        _sequence, position = load(locations, row, 8)
        start = head * parts
        end = start + jnp.minimum(div_mod(position, PAGE)[0] + 1 - first_page(firsts, row), parts)

        def read_max(index: jax.Array) -> jax.Array:
            return load_float(partials.statistics, 2 * index)

        def read_part(index: jax.Array) -> list[jax.Array]:
            return load_floats(partials.statistics, index, 2) + load_floats(
                partials.sums, index * (size // 4) + quad, 4
            )

        @when(position >= 0)
        def _() -> None:
            def add_part(state: Any, part: list[jax.Array]) -> Any:
                part_max, *values = part
                weight = exp2(part_max - row_max)
                return [fma(weight, value, before) for value, before in zip(values, state, strict=True)]

            lane_max = prefetching_loop(start + lane, end, WARP, _AHEAD, read_max, maximum, np.float32(MASKED))
            row_max = warp_reduce(maximum, lane_max)
            state = prefetching_loop(start + slice, end, 8, _AHEAD, read_part, add_part, [np.float32(0)] * 5)
            denominator, *sums = (warp_reduce(operator.add, value, lanes=8, stride=4) for value in state)
            when(slice == 0)(lambda: store_output(out, gates, size, head, quad, [sum / denominator for sum in sums]))

    blocks = rows * heads * size // 16 // WARPS
    return launch(merge_parts, blocks, [gates, locations, firsts, partials], [out], target)[0]
