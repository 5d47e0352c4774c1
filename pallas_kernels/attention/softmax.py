"""A warp's running softmax for 16 queries of one KV head, on the tensor cores.

Each query is a token and one of its heads. Where each token has a list of its own, all 16 are of one token. Tokens and
dimensions are dealt to the lanes in whatever order lets each read runs of memory.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.output import UNSEEN
from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.tiles import Tables
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import exp2, fma, larger, pair, total
from pallas_kernels.threads.control import THREADS, WARP, across, loop, rolled, split, thread
from pallas_kernels.threads.memory import Ref, load, load_floats, store
from pallas_kernels.threads.tensor_cores import mma

QUERIES = 16


class Attended(NamedTuple):
    """A lane's share of one query's softmax, before the division."""

    is_real: jax.Array
    head: jax.Array  # counted through all rows
    top: jax.Array
    mass: jax.Array
    sums: list[tuple[jax.Array, list[jax.Array]]]  # runs of four, each with its number among the head's


def query_stride(queries: Any, tables: Tables, pools: list[Pages]) -> int:
    """From one token's queries of a KV head to the next one's."""
    group: int = queries.shape[1] // pools[0].heads
    return group if tables.lists is None else -(-group // QUERIES) * QUERIES


def staged_words(size: int) -> int:
    """The shared memory that a block needs."""
    return size // 4 * THREADS


def attend_pages(
    queries: Ref,
    places: Ref,
    tables: Tables,
    pools: list[Pages],
    staged: Ref,
    job: tuple[jax.Array, ...],
    part: Any,
    parts: int,
    target: Target,
) -> Iterator[Attended]:
    """Inside a kernel: attends to the pages `part`, `part + parts` and so on, and gives the lane's two queries.

    The `job` is a KV head, a sequence, the first query and the end of the sequence's queries.
    """
    kv_head, sequence, first, end = job
    keys, values = pools
    _, heads, size = queries.shape
    group = heads // keys.heads
    stride = query_stride(queries, tables, pools)
    key_type, value_type = (pool.operand(target) for pool in pools)
    # The loads that overlap: steps of 16 dimensions of keys, and dimensions of values. F32 takes twice the registers.
    steps = 2 if keys.type == "f32" else 4
    reach = 128 if values.type == "f32" else 256
    me = thread()
    g, t = split(me & WARP - 1, 4)
    # The lane's two queries, and the warp's last.
    own = [split(jnp.minimum(first + index, end - 1), stride) for index in (g, g + 8, QUERIES - 1)]
    positions = [load(places, row, 8)[1] for row, _ in own]
    own_heads = [row * heads + kv_head * group + jnp.minimum(head, group - 1) for row, head in own[:2]]

    def stage_queries(start: jax.Array, _: None) -> None:
        """Registers cannot hold the queries beside the sums. Each thread keeps its own, so no barrier is needed."""
        quads = [head * (size // 4) + 4 * start + t for head in own_heads]
        loaded = [[load_floats(queries, quad, 4, skip=4 * step) for quad in quads] for step in range(4)]
        for step, q in enumerate(loaded):
            words = [pair(row[i], row[i + 1], key_type) for i in (0, 2) for row in q]
            store(staged, start * THREADS + me, words, skip=step * THREADS)

    def add_page(page: jax.Array, state: Any) -> Any:
        tile = tables.tile(keys, (own[2][0], sequence, positions[2], kv_head), page, g, 4)

        def add_keys(start: jax.Array, scores: Any) -> Any:
            for step in (start + i for i in range(steps)):
                k = tile.key_operands(16 * step + 4 * t, key_type)
                q = load(staged, step * THREADS + me, 16)
                scores = [mma(c, q, b, target, key_type) for c, b in zip(scores, k, strict=True)]
            return scores

        def soften(r: int, top: jax.Array, mass: jax.Array) -> Any:
            """The lane has the scores of tokens 8t to 8t + 7."""
            last = positions[r] - page * PAGE - 8 * t
            seen = [jnp.where(i <= last, scores[i % 4][2 * r + i // 4], UNSEEN) for i in range(8)]
            new_top = across(larger, functools.reduce(larger, seen, top), 4)
            weights = [exp2(score - new_top) for score in seen]
            decay = exp2(top - new_top)
            return weights, decay, new_top, fma(mass, decay, total(weights))

        def add_values(starts: range, four: jax.Array, sums: list[Any]) -> list[Any]:
            tokens = [tile.locate(8 * t + four + i) for i in range(4)]
            a = [jnp.where(four == 0, p[i], p[4 + i]) for i in range(4)]
            sums = list(sums)
            for start in starts:
                v = [values.run(token, start + 8 * g, 8) for token in tokens]
                operands = zip(values.pairs(v[:2], value_type), values.pairs(v[2:], value_type), strict=True)
                for i, b in enumerate(operands, start // 8):
                    sums[i] = mma(sums[i], a, b, target, value_type)
            return sums

        scores = loop(0, rolled(size // 16, first), steps, add_keys, [[np.float32(0)] * 4] * 4)
        weights, decays, tops, masses = map(list, zip(*map(soften, range(2), *state[:2]), strict=True))
        sums = [[x * decays[i // 2] for i, x in enumerate(c)] for c in state[2]]
        p = [pair(each[i], each[i + 1], value_type) for i in range(0, 8, 2) for each in weights]
        for start in range(0, size, reach):
            starts = range(start, min(start + reach, size), 64)
            sums = loop(0, rolled(8, first), 4, functools.partial(add_values, starts), sums)
        return tops, masses, sums

    loop(0, size // 16, 4, stage_queries, None)
    empty = [np.float32(UNSEEN)] * 2, [np.float32(0)] * 2, [[np.float32(0)] * 4] * (size // 8)
    tops, masses, sums = loop(part, split(positions[2], PAGE)[0] + 1, parts, add_page, empty)
    for r, head in enumerate(own_heads):
        index = first + g + 8 * r
        is_real = index < end if stride == group else split(index, stride)[1] < group
        fours = [
            (16 * start + 4 * t + quad, [sums[8 * start + 4 * (quad % 2) + i][2 * r + quad // 2] for i in range(4)])
            for start, quad in np.ndindex(size // 64, 4)
        ]
        yield Attended(is_real, head, tops[r], across(operator.add, masses[r], 4), fours)
