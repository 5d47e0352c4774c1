"""Reading and writing the pool of keys and values. A sheet is one head's part of one page."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import byte_value, narrow, nearest, pair, peak, permute, widen
from pallas_kernels.threads.control import WARP, across, shuffle, split, swap, when
from pallas_kernels.threads.instruction import as_float, word
from pallas_kernels.threads.memory import load, store

PAGE = 32  # tokens
BLOCK = 32  # numbers of a token that share a scale
HEAD_SIZES = (64, 128, 256)

Run = list[jax.Array]  # consecutive numbers: as they are stored if they have 16 bits, and else as floats


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """Keys or values as [page, head, token, element], or if `transposed` as [page, head, element, token].

    In q8_0 and q4_0 each BLOCK numbers have an F16 scale, and a byte of q4_0 holds numbers j and j + 16 of a block.
    """

    data: Any
    scales: Any
    type: str = field(metadata={"static": True})
    size: int = field(metadata={"static": True})  # of a head
    transposed: bool = field(metadata={"static": True})

    @property
    def heads(self) -> int:
        return self.data.shape[1]

    def operand(self, target: Target) -> str:
        """The type that the tensor cores take these as."""
        return "bf16" if self.type == "bf16" and not target.is_turing else "f16"

    def keys(self, sheet: jax.Array, dimension: jax.Array, part: jax.Array, count: int) -> list[Run]:
        """For four dimensions from a multiple of 4 on, the run of `count` tokens that is number `part` of the page."""
        runs, scales = PAGE // count, []
        if self.scales is not None:
            pairs = load(self.scales, self._block(sheet, dimension) * runs + part, 2 * count)
            scales = [widen(pairs[i // 2], i % 2) for i in range(count)]
        start = self._element(sheet, dimension) * runs + part
        return [self._run(start, i * runs, count, dimension, scales) for i in range(4)]

    def run(self, row: jax.Array, dimension: jax.Array, count: int) -> Run:
        """One token's numbers from a multiple of `count` on. `row` counts the tokens of all sheets."""
        scales = []
        if self.scales is not None:
            scales = [widen(load(self.scales, self._block(row, dimension), 2)[0], 0)] * count
        return self._run(split(self._element(row, dimension), count)[0], 0, count, dimension, scales)

    def floats(self, run: Run) -> list[jax.Array]:
        return [widen(x, i, self.type) for x in run for i in range(2)] if self._halves else run

    def pairs(self, runs: list[Run], operand: str) -> list[jax.Array]:
        """Each number of one run with that of the other, as an operand of the tensor cores."""
        first, second = runs
        if operand == self.type:
            return [permute(*x, selector) for x in zip(first, second, strict=True) for selector in (0x5410, 0x7632)]
        return list(map(pair, self.floats(first), self.floats(second)))

    def neighbours(self, run: Run, operand: str) -> list[jax.Array]:
        """The numbers of one run two by two, as such operands."""
        if operand == self.type:
            return run
        floats = self.floats(run)
        return list(map(pair, floats[::2], floats[1::2]))

    def write(self, sheet: jax.Array, token: jax.Array, dimension: jax.Array, value: jax.Array) -> None:
        """A warp stores one block, in which each lane has a number."""

        def put(buffer: Any, place: Any, stored: jax.Array) -> None:
            row = sheet * PAGE + token
            index = place(sheet, dimension) * PAGE + token if self.transposed else place(row, dimension)
            store(buffer, index, [stored], size=buffer.dtype.itemsize)

        if self.scales is None:
            put(self.data, self._element, narrow(value, self.type) if self._halves else value)
            return
        lane, largest = dimension & (BLOCK - 1), peak([value], WARP)
        if self.type == "q8_0":
            scale = largest / 127
        else:
            scale = shuffle(value, across(jnp.minimum, jnp.where(jnp.abs(value) < largest, WARP - 1, lane))) / -8
        code = nearest(value * jnp.where(jnp.abs(scale) > 1e-30, 1 / scale, 0))
        when(lane == 0)(lambda: put(self.scales, self._block, narrow(scale)))
        if self.type == "q8_0":
            put(self.data, self._element, code)
        else:
            code = jnp.minimum(code, 7) + 8
            both = code | swap(code, 16) << 4
            when(lane < 16)(lambda: put(self.data, self._element, both))

    @property
    def _halves(self) -> bool:
        return self.type in ("f16", "bf16")

    def _block(self, outer: jax.Array, dimension: jax.Array) -> jax.Array:
        return outer * (self.size // BLOCK) + split(dimension, BLOCK)[0]

    def _element(self, outer: jax.Array, dimension: jax.Array) -> jax.Array:
        if self.type == "q4_0":
            return self._block(outer, dimension) * 16 + (dimension & 15)
        return outer * self.size + dimension

    def _run(self, index: jax.Array, skip: int, count: int, dimension: jax.Array, scales: list[jax.Array]) -> Run:
        words = load(self.data, index, count * self.data.dtype.itemsize, skip)
        if self.scales is None:
            return words if self._halves else list(map(as_float, words))
        if self.type == "q8_0":
            words, zero = [x ^ word(0x80808080) for x in words], 128
        else:
            words, zero = [x >> (dimension >> 2 & 4) & 0x0F0F0F0F for x in words], 8
        return [byte_value(words[i // 4], i % 4, zero) * scale for i, scale in enumerate(scales)]
