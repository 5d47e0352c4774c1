"""The input of a quantized matrix, rounded to 8 bits, and the arithmetic that all kernels for such matrices share.

The products of a group of codes are summed as integers, which is exact in any order. What follows is in F32, and has
one order in every kernel, so that a row's bits do not depend on the kernel that computes it:

1. The group's sum times its scale is rounded once, and `Factor.add` adds it to a slice's sum.
2. Slice s of `slices_of` has the units s, s + slices, and so on, and takes their groups from first to last.
3. The slices' sums are added from first to last.
"""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.formats.format import Grouping
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import abs_max, fma, ordered_sum, round_to_int
from pallas_kernels.threads.control import div_mod, shuffle_xor, warp_reduce, when
from pallas_kernels.threads.memory import load, load_floats, store
from pallas_kernels.tiling import Tiled

GROUP = 32  # the numbers of the input that share a scale


def slices_of(matrix: Tiled, target: Target) -> int:
    """Returns the number of partial sums of a matrix row, which is a power of two."""
    most = 1 << (matrix.units.bit_length() - 1)
    return max(4, min(target.slices, most))


class Factor(NamedTuple):
    """A token's scale for one group, and the sum of its codes there if the weights have mins."""

    scale: jax.Array
    sum: jax.Array | None

    def add(self, start: jax.Array, scaled_products: jax.Array, negated_min: jax.Array | None) -> jax.Array:
        value = scaled_products if negated_min is None else fma(negated_min, self.sum, scaled_products)
        return fma(self.scale, value, start)


class Quantized(NamedTuple):
    """Rows of 8-bit codes, with a scale for each 32.

    A kernel names a unit of a row by the index `unit * rows + row`.
    """

    codes: Any  # int32 [units, rows, 16]: index 4t + j has word 4j + t, so that a lane of `mma` finds its own together
    factors: Any  # float32 [units, rows, 4]: the two scales, and the sums of the codes of each
    sums_of_16: Any = None  # int16 [units, rows, 4]: the sums of each 16 codes

    @classmethod
    def shapes(cls, rows: int, units: int) -> "Quantized":
        sizes = (16, jnp.int32), (4, jnp.float32), (4, jnp.int16)
        return cls(*(jax.ShapeDtypeStruct((units, rows, size), dtype) for size, dtype in sizes))

    @staticmethod
    def pieces_for(grouping: Grouping) -> list[tuple[int, int]]:
        """Returns the bytes of a piece, and the pieces of a unit, for each field that `mma` and `factors_for` read."""
        pieces = [(16, 4), (16, 1)]
        if grouping == Grouping(4, has_mins=True):
            pieces.append((8, 1))
        return pieces

    @property
    def rows(self) -> int:
        return self.codes.shape[1]

    def write(self, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
        """Rounds and stores a row's four numbers from `4 * quad` on. Neighbouring lanes must have the next four."""
        scale = abs_max(values, 8) / 127
        inverse = jnp.where(scale > 1e-30, 1 / scale, 0)
        codes = [round_to_int(value * inverse) for value in values]
        sum_of_16 = warp_reduce(operator.add, ordered_sum(codes), 4)
        sum_of_32 = sum_of_16 + shuffle_xor(sum_of_16, 4)
        unit, quad_in_unit = div_mod(quad, 16)
        run, quad_in_run = div_mod(quad_in_unit, 4)
        index = unit * self.rows + row

        @when(quad < quads)
        def _() -> None:
            packed = ordered_sum([(code & 255) << 8 * i for i, code in enumerate(codes)])
            store(self.codes, 16 * index + 4 * quad_in_run + run, [packed])
            factor = jnp.where(run & 1, sum_of_32.astype(jnp.float32), scale)

            @when(quad_in_run == 0)
            def _() -> None:
                store(self.factors, 4 * index + 2 * (run & 1) + (run >> 1), [factor])
                store(self.sums_of_16, 4 * index + run, [sum_of_16], size=2)

    def words(self, index: jax.Array) -> list[jax.Array]:
        """Loads a unit's codes, in their order."""
        stored = load(self.codes, index, 64)
        return [stored[4 * (i % 4) + i // 4] for i in range(16)]

    def integer_sums(self, index: jax.Array, groups: int, skip: int = 0) -> list[jax.Array]:
        """Loads the sums of a unit's codes, in two or four groups."""
        words = load(self.sums_of_16, index, 8, skip)
        sums = [half for pair in words for half in (pair << 16 >> 16, pair >> 16)]
        return sums if groups == 4 else [ordered_sum(sums[:2]), ordered_sum(sums[2:])]

    def factors_for(self, grouping: Grouping, index: jax.Array, skip: int = 0) -> list[Factor]:
        """Loads a factor for each group of the weights, with only what their format needs."""
        groups, has_mins = grouping
        if has_mins and groups == 2:
            loaded = load_floats(self.factors, index, 4, skip)
            return list(map(Factor, loaded[:2], loaded[2:]))
        scales = load_floats(self.factors, 2 * index, 2, 2 * skip)
        sums: list[Any] = [None] * groups
        if has_mins:
            sums = [each.astype(jnp.float32) for each in self.integer_sums(index, groups, skip)]
        return [Factor(scales[2 * group // groups], sums[group]) for group in range(groups)]
