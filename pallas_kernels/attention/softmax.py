"""The online softmax of a block's queries on the tensor cores. A query is a token and one of its heads.

A warp has 16 queries. With g, t = divmod(lane, 4), a lane has the queries g and g + 8, and their scores for tokens 8t
to 8t + 7 of a tile. Where a block has few queries, several warps have the same ones, and share out first the tile's
tokens and then the dimensions of its values. Each number comes from the same instructions either way.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.pages import BLOCK, Pages
from pallas_kernels.attention.parts import EMPTY, MASKED, Statistics
from pallas_kernels.attention.staging import OPERANDS, StagedTile, tile_words
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import exp2, fma, maximum, ordered_sum, pack_halves
from pallas_kernels.threads.control import div_mod, loop, warp_in_block, warp_reduce
from pallas_kernels.threads.memory import Ref, Region, load, load_floats, store
from pallas_kernels.threads.opcodes import THREADS, WARP
from pallas_kernels.threads.tensor_cores import mma

QUERIES = 16
_STEPS = 4  # of 16 dimensions each, whose loads overlap

Sums = list[list[Any]]  # `c` operands of `mma`


class Softmax(NamedTuple):
    """A lane's share of the softmax of its two queries. The denominators cover only the lane's own tokens."""

    statistics: list[Statistics]
    sums: Sums  # one operand for each 8 dimensions

    def quads(self, query: int) -> dict[int, list[Any]]:
        """Returns the sums of query 0 or 1 in runs of four, by their distance from the lane's first run."""
        return {
            8 * block + column: [c[2 * query + column] for c in self.sums[4 * block : 4 * block + 4]]
            for block, column in np.ndindex(len(self.sums) // 4, 2)
        }


def shared_words(size: int, sharers: int) -> int:
    """Returns a block's shared memory: a tile, the queries, and any scores that warps exchange."""
    score_words = 4 * OPERANDS * THREADS // sharers if sharers > 1 else 0
    return tile_words(size) + _query_words(size, sharers) + score_words


def _query_words(size: int, sharers: int) -> int:
    return size // 4 * THREADS // sharers


class WarpQueries:
    """A warp's queries, which so many `sharers` have in common."""

    def __init__(self, shared: Ref, kv_cache: list[Pages], sharers: int, target: Target) -> None:
        keys, values = kv_cache
        warp, self._lane = warp_in_block()
        query_warp, self.share = div_mod(warp, sharers)
        self.tile = StagedTile(shared, kv_cache, target)
        self.first = QUERIES * query_warp  # among the block's queries
        self._size = keys.size
        self._sharers = sharers
        self._key_type = keys.operand(target)
        self._value_type = values.operand(target)
        self._target = target
        self._blocks = keys.size // BLOCK // sharers  # of the values' dimensions
        self.first_quad = self.share * self._blocks * (BLOCK // 4) + 2 * (self._lane & 3)  # of the lane's sums
        # Shared memory has rows of a piece for each thread, in which sharers count once.
        self._column = query_warp * WARP + self._lane
        self._columns = THREADS // sharers
        self._queries = Region(shared, 4 * tile_words(keys.size))
        self._scores = Region(shared, self._queries.start + 4 * _query_words(keys.size, sharers))

    def empty_softmax(self) -> Softmax:
        return Softmax([EMPTY] * 2, [[np.float32(0)] * 4] * (OPERANDS * self._blocks))

    def stage(self, queries: Ref, heads: list[jax.Array]) -> None:
        """Puts the lane's two queries in shared memory, since registers cannot hold them beside the sums.

        The `heads` count through all rows.
        """

        def stage_steps(start: jax.Array, _: None) -> None:
            quads = [head * (self._size // 4) + 4 * start + (self._lane & 3) for head in heads]
            loaded = [[load_floats(queries, quad, 4, skip=4 * step) for quad in quads] for step in range(_STEPS)]
            for step, q in enumerate(loaded):
                words = [pack_halves(row[i], row[i + 1], self._key_type) for i in (0, 2) for row in q]
                store(self._queries, start * self._columns + self._column, words, skip=step * self._columns)

        loop(self.share * _STEPS, self._size // 16, self._sharers * _STEPS, stage_steps)

    def score_keys(self, has_queries: jax.Array) -> Sums:
        """Returns the scores for the warp's share of the tile's keys. Its sharers can read them after a barrier."""
        count = OPERANDS // self._sharers
        first = self.share * count

        def add_steps(start: jax.Array, scores: Sums) -> Sums:
            for step in range(_STEPS):
                q = load(self._queries, start * self._columns + self._column, 16, skip=step * self._columns)
                operands = self.tile.operands(start, step, first, count)
                scores = [mma(c, q, b, self._target, self._key_type) for c, b in zip(scores, operands, strict=True)]
            return scores

        steps = jnp.where(has_queries, self._size // 16, 0)
        scores: Sums = loop(0, steps, _STEPS, add_steps, [[np.float32(0)] * 4] * count)
        if self._sharers > 1:
            for i, c in enumerate(scores):
                store(self._scores, first * self._columns + self._column, c, skip=i * self._columns)
        return scores

    def add_values(self, softmax: Softmax, scores: Sums, lasts: list[jax.Array]) -> Softmax:
        """Adds the tile's values, weighted by their scores. Each query sees the tile's tokens up to one of `lasts`."""
        if self._sharers > 1:
            scores = [load_floats(self._scores, self._column, 4, skip=i * self._columns) for i in range(OPERANDS)]
        statistics = []
        weights = []
        decays = []
        for query, old in enumerate(softmax.statistics):
            last = lasts[query] - 8 * (self._lane & 3)
            masked = [jnp.where(i <= last, scores[i % 4][2 * query + i // 4], MASKED) for i in range(8)]
            max_score = warp_reduce(maximum, functools.reduce(maximum, masked, old.max_score), 4)
            weights.append([exp2(score - max_score) for score in masked])
            decays.append(exp2(old.max_score - max_score))
            statistics.append(Statistics(max_score, fma(old.denominator, decays[query], ordered_sum(weights[query]))))
        sums = [[x * decays[i // 2] for i, x in enumerate(c)] for c in softmax.sums]
        first_fragment = 2 * self._blocks * self.share
        for half in range(2):
            tokens = 4 * half, 4 * half + 2
            a = [pack_halves(each[i], each[i + 1], self._value_type) for i in tokens for each in weights]
            for block in range(self._blocks):
                operands = self.tile.operands(first_fragment, 2 * block + half, 0, OPERANDS)
                for i, b in enumerate(operands, OPERANDS * block):
                    sums[i] = mma(sums[i], a, b, self._target, self._value_type)
        return Softmax(statistics, sums)
