"""Reads and writes the paged KV cache. A `head_page` numbers one head's part of one page: page * heads + head."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import (
    abs_max,
    as_float,
    byte_value,
    from_half,
    pack_halves,
    permute_bytes,
    round_to_int,
    to_half,
    word,
)
from pallas_kernels.threads.control import div_mod, shuffle, shuffle_xor, warp_reduce, when
from pallas_kernels.threads.memory import load, store
from pallas_kernels.threads.opcodes import WARP

PAGE = 32  # tokens
BLOCK = 32  # numbers of a token that share a scale
HEAD_SIZES = (64, 128, 256)


class Run(NamedTuple):
    """Consecutive numbers as they are stored. Nothing waits for their loads until they are decoded."""

    words: list[jax.Array]
    scales: list[jax.Array]  # as F16: one for each number if the run is transposed, and otherwise one for all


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
        """Returns the type that the tensor cores take these as."""
        return "bf16" if self.type == "bf16" and not target.is_turing else "f16"

    def transposed_runs(
        self, head_page: jax.Array, dimension: jax.Array, part: jax.Array, count: int, skip: int = 0
    ) -> list[Run]:
        """Loads run number `part` of the page, of `count` tokens, for four dimensions from a multiple of 4 on.

        The dimensions lie a constant `skip` blocks further on, which costs no arithmetic.
        """
        runs = PAGE // count
        scales = []
        if self.scales is not None:
            scales = load(self.scales, self._block(head_page, dimension) * runs + part, 2 * count, skip * runs)
        start = self._element(head_page, dimension) * runs + part
        skipped = skip * self._block_elements
        return [Run(self._words(start, count, (skipped + i) * runs), scales) for i in range(4)]

    def run(self, row: jax.Array, dimension: jax.Array, count: int, skip: int = 0) -> Run:
        """Loads one token's numbers from a multiple of `count` on. `row` counts the tokens of all heads and pages."""
        scales = []
        if self.scales is not None:
            scales = load(self.scales, self._block(row, dimension), 2, skip)
        start, _ = div_mod(self._element(row, dimension), count)
        return Run(self._words(start, count, skip * self._block_elements // count), scales)

    def floats(self, run: Run, dimension: jax.Array, count: int) -> list[jax.Array]:
        """Decodes a run of `count` numbers that was loaded for this `dimension`."""
        if self._is_16_bit:
            return [from_half(x, i, self.type) for x in run.words for i in range(2)]
        if self.scales is None:
            return list(map(as_float, run.words))
        if self.type == "q8_0":
            words = [x ^ word(0x80808080) for x in run.words]
            zero_point = 128
        else:
            words = [x >> (dimension >> 2 & 4) & 0x0F0F0F0F for x in run.words]
            zero_point = 8
        if self.transposed:
            scales = [from_half(run.scales[i // 2], i % 2) for i in range(count)]
        else:
            scales = [from_half(run.scales[0], 0)] * count
        return [byte_value(words[i // 4], i % 4, zero_point) * scale for i, scale in enumerate(scales)]

    def columns(self, runs: list[Run], dimension: jax.Array, operand: str) -> list[jax.Array]:
        """Turns four runs of four numbers into four operands of two words. Operand i has number i of each run."""
        pairs = []
        for first, second in (runs[:2], runs[2:]):
            if operand == self.type:
                words = zip(first.words, second.words, strict=True)
                pairs.append([permute_bytes(*both, selector) for both in words for selector in (0x5410, 0x7632)])
            else:
                pairs.append(list(map(pack_halves, *(self.floats(run, dimension, 4) for run in (first, second)))))
        return [pair for column in zip(*pairs, strict=True) for pair in column]

    def rows(self, runs: list[Run], dimension: jax.Array, operand: str) -> list[jax.Array]:
        """Turns each run of four numbers into an operand of two words."""
        if operand == self.type:
            return [pair for run in runs for pair in run.words]
        floats = [x for run in runs for x in self.floats(run, dimension, 4)]
        return list(map(pack_halves, floats[::2], floats[1::2]))

    def write(self, head_page: jax.Array, token: jax.Array, dimension: jax.Array, value: jax.Array) -> None:
        """Quantizes and stores one block as a warp, in which each lane has a number."""

        def put(buffer: Any, index_of: Any, stored: jax.Array) -> None:
            row = head_page * PAGE + token
            index = index_of(head_page, dimension) * PAGE + token if self.transposed else index_of(row, dimension)
            store(buffer, index, [stored], size=buffer.dtype.itemsize)

        if self.scales is None:
            put(self.data, self._element, to_half(value, self.type) if self._is_16_bit else value)
            return
        lane = dimension & (BLOCK - 1)
        largest = abs_max([value], WARP)
        if self.type == "q8_0":
            scale = largest / 127
        else:
            # The first of the largest numbers becomes -8.
            first_largest = warp_reduce(jnp.minimum, jnp.where(jnp.abs(value) < largest, WARP - 1, lane))
            scale = shuffle(value, first_largest) / -8
        code = round_to_int(value * jnp.where(jnp.abs(scale) > 1e-30, 1 / scale, 0))
        when(lane == 0)(lambda: put(self.scales, self._block, to_half(scale)))
        if self.type == "q8_0":
            put(self.data, self._element, code)
        else:
            code = jnp.minimum(code, 7) + 8
            both = code | shuffle_xor(code, 16) << 4
            when(lane < 16)(lambda: put(self.data, self._element, both))

    @property
    def _is_16_bit(self) -> bool:
        return self.type in ("f16", "bf16")

    @property
    def _block_elements(self) -> int:
        return BLOCK // 2 if self.type == "q4_0" else BLOCK

    def _block(self, outer: jax.Array, dimension: jax.Array) -> jax.Array:
        return outer * (self.size // BLOCK) + div_mod(dimension, BLOCK)[0]

    def _element(self, outer: jax.Array, dimension: jax.Array) -> jax.Array:
        if self.type == "q4_0":
            return self._block(outer, dimension) * 16 + (dimension & 15)
        return outer * self.size + dimension

    def _words(self, index: jax.Array, count: int, skip: int) -> list[jax.Array]:
        return load(self.data, index, count * self.data.dtype.itemsize, skip)
