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
from pallas_kernels.threads.arithmetic import fma, nearest, peak, total
from pallas_kernels.threads.control import across, split, swap, when
from pallas_kernels.threads.memory import load, load_floats, store
from pallas_kernels.tiling import Tiled


def slices_of(matrix: Tiled, target: Target) -> int:
    """The number of partial sums of a matrix row."""
    return max(4, min(target.slices, 1 << matrix.units.bit_length() - 1))


class Factor(NamedTuple):
    """What a token brings to a group: its scale, and the sum of its codes if the weights have floors."""

    scale: jax.Array
    sum: jax.Array | None

    def add(self, start: jax.Array, scaled_products: jax.Array, negated_floor: jax.Array | None) -> jax.Array:
        value = scaled_products if negated_floor is None else fma(negated_floor, self.sum, scaled_products)
        return fma(self.scale, value, start)


class Quantized(NamedTuple):
    """Each 32 numbers of a row have a scale. A kernel names a unit of a row by the index `unit * rows + row`."""

    codes: Any  # int32 [units, rows, 16]: place 4t + j has word 4j + t, so that a lane of `mma` finds its own together
    factors: Any  # float32 [units, rows, 4]: the two scales, and the sums of the codes of each
    sixteens: Any = None  # int16 [units, rows, 4]: the sums of each 16 codes

    @classmethod
    def shapes(cls, rows: int, units: int) -> "Quantized":
        sizes = (16, jnp.int32), (4, jnp.float32), (4, jnp.int16)
        return cls(*(jax.ShapeDtypeStruct((units, rows, size), dtype) for size, dtype in sizes))

    @staticmethod
    def pieces_for(grouping: Grouping) -> list[tuple[int, int]]:
        """For each field that `mma` and `factors_for` read: the bytes of a piece, and the pieces of a row's unit."""
        pieces = [(16, 4), (16, 1)]
        return [*pieces, (8, 1)] if grouping == Grouping(4, has_floors=True) else pieces

    @property
    def rows(self) -> int:
        return self.codes.shape[1]

    def write(self, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
        """Rounds and stores a row's four numbers from `4 * quad` on. Neighbouring lanes must have the next four."""
        scale = peak(values, 8) / 127
        inverse = jnp.where(scale > 1e-30, 1 / scale, 0)
        codes = [nearest(value * inverse) for value in values]
        sixteen = across(operator.add, total(codes), 4)
        thirty_two = sixteen + swap(sixteen, 4)
        unit, within = split(quad, 16)
        run, word = split(within, 4)
        index = unit * self.rows + row

        @when(quad < quads)
        def _() -> None:
            packed = total([(code & 255) << 8 * i for i, code in enumerate(codes)])
            store(self.codes, 16 * index + 4 * word + run, [packed])
            factor = jnp.where(run & 1, thirty_two.astype(jnp.float32), scale)

            @when(word == 0)
            def _() -> None:
                store(self.factors, 4 * index + 2 * (run & 1) + (run >> 1), [factor])
                store(self.sixteens, 4 * index + run, [sixteen], size=2)

    def words(self, index: jax.Array) -> list[jax.Array]:
        """A unit's codes, in their order."""
        stored = load(self.codes, index, 64)
        return [stored[4 * (word % 4) + word // 4] for word in range(16)]

    def integer_sums(self, index: jax.Array, groups: int, skip: int = 0) -> list[jax.Array]:
        """The sums of a unit's codes, in two or four groups."""
        words = load(self.sixteens, index, 8, skip)
        sixteens = [half for word in words for half in (word << 16 >> 16, word >> 16)]
        return sixteens if groups == 4 else [total(sixteens[:2]), total(sixteens[2:])]

    def factors_for(self, grouping: Grouping, index: jax.Array, skip: int = 0) -> list[Factor]:
        """One for each group of the weights. Only what their format needs is loaded."""
        groups, has_floors = grouping
        if has_floors and groups == 2:
            found = load_floats(self.factors, index, 4, skip)
            return list(map(Factor, found[:2], found[2:]))
        scales = load_floats(self.factors, 2 * index, 2, 2 * skip)
        sums: list[Any] = [None] * groups
        if has_floors:
            sums = [each.astype(jnp.float32) for each in self.integer_sums(index, groups, skip)]
        return [Factor(scales[2 * group // groups], sums[group]) for group in range(groups)]
