"""Quantized weights on their way through shared memory to the int8 tensor cores.

A thread unpacks a whole unit, but `mma` wants each group spread over four lanes. So the thread stores a record of the
unit's signed codes, scales and mins, and a warp reads the records of 16 rows back as an operand.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.formats.format import Codes, Grouping
from pallas_kernels.quantized import Factor
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import as_float, fma, word
from pallas_kernels.threads.control import div_mod
from pallas_kernels.threads.memory import Ref, load_floats, load_matrices, store
from pallas_kernels.threads.tensor_cores import mma

# An integer sum that starts at the bits of this float stays that float plus the sum, so it needs no conversion. A
# scale has at most 19 significant bits, so its product with this is exact, and one FMA rounds sum * scale once.
_START = np.float32(3 << 22)


class Tokens(NamedTuple):
    """A lane's share of one unit of 8 tokens."""

    words: Sequence[jax.Array]  # its operand for each 16 weights
    factors: Sequence[Sequence[Factor]]  # of its two columns, for each group


def record_bytes(grouping: Grouping) -> int:
    """Returns an odd multiple of 16, so that the records of 8 rows lie in different banks."""
    pieces = 4 + ceil_div(_factor_count(grouping), 4)
    return 16 * (pieces | 1)


class Records(NamedTuple):
    """The records in a block's shared memory."""

    shared: Ref
    grouping: Grouping

    def write(self, record: jax.Array, unit: Codes) -> None:
        start = record * (record_bytes(self.grouping) // 16)
        words = [_signed(codes, unit.zero_point) for codes in unit.words]
        words += unit.scales
        if unit.mins:
            words += [-value for value in unit.mins]
        for first in range(0, len(words), 4):
            piece = words[first : first + 4]
            store(self.shared, start * (4 // len(piece)), piece, skip=first // len(piece))

    def multiply(
        self, first: jax.Array, skip: int, lane: jax.Array, tokens: Sequence[Tokens], sums: list[Any], target: Target
    ) -> list[Any]:
        """Adds the products of the 16 records from `first + skip` on to `sums`, which has a c for each 8 `tokens`."""
        pieces = record_bytes(self.grouping) // 16
        groups, has_mins = self.grouping
        half, row = div_mod(lane, 16)
        start = (first + row) * pieces + half
        a = [x for piece in (0, 2) for x in load_matrices(self.shared, start, skip * pieces + piece)]
        lane_piece = (first + (lane >> 2)) * pieces
        upper, lower = (self._factors(lane_piece, (skip + offset) * pieces + 4) for offset in (0, 8))
        runs = 4 // groups
        sums = list(sums)
        for group in range(groups):
            scales = [factors[group] for factors in (upper, lower)]
            mins = [factors[groups + group] if has_mins else None for factors in (upper, lower)]
            offsets = [scale * -_START for scale in scales]
            for n, octet in enumerate(tokens):
                group_a = a[2 * runs * group : 2 * runs * (group + 1)]
                group_b = octet.words[runs * group : runs * (group + 1)]
                products = mma([_START.view(np.int32)] * 4, group_a, group_b, target, "s8")
                scaled = [fma(as_float(x), scales[i // 2], offsets[i // 2]) for i, x in enumerate(products)]
                sums[n] = [octet.factors[i % 2][group].add(sums[n][i], scaled[i], mins[i // 2]) for i in range(4)]
        return sums

    def _factors(self, piece: jax.Array, skip: int) -> list[jax.Array]:
        count = _factor_count(self.grouping)
        if count == 2:
            return load_floats(self.shared, 2 * piece, 2, 2 * skip)
        return [x for i in range(count // 4) for x in load_floats(self.shared, piece, 4, skip + i)]


def _factor_count(grouping: Grouping) -> int:
    return 2 * grouping.groups if grouping.has_mins else grouping.groups


def _signed(codes: jax.Array, zero_point: int) -> jax.Array:
    """Subtracts `zero_point` from four unsigned bytes. No byte carries, since each result fits a signed byte."""
    if zero_point == 0:
        return codes
    if zero_point != 128:
        codes = codes + (128 - zero_point) * 0x01010101
    return codes ^ word(0x80808080)
