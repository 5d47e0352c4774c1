"""A warp's online softmax for 16 queries of one KV head, on the tensor cores.

Each query is a token and one of its heads. In sparse attention, all 16 are of one token. Tokens and dimensions go to
the lanes in whatever order lets each lane read runs of memory.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.output import MASKED
from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.tiles import PageTables
from pallas_kernels.target import Target, round_up
from pallas_kernels.threads.arithmetic import exp2, fma, maximum, ordered_sum, pack_halves
from pallas_kernels.threads.control import div_mod, loop, opaque_bound, thread_index, warp_reduce
from pallas_kernels.threads.memory import Ref, load, load_floats, store
from pallas_kernels.threads.opcodes import THREADS, WARP
from pallas_kernels.threads.tensor_cores import mma

QUERIES = 16


class Attended(NamedTuple):
    """A lane's share of one query's softmax, before the division."""

    is_real: jax.Array
    head: jax.Array  # counted through all rows
    max_score: jax.Array
    denominator: jax.Array
    sums: list[tuple[jax.Array, list[jax.Array]]]  # runs of four, each with its number among the head's


def query_stride(queries: Any, tables: PageTables, kv_cache: list[Pages]) -> int:
    """Returns the distance from one token's queries of a KV head to the next one's."""
    group: int = queries.shape[1] // kv_cache[0].heads
    return group if tables.chosen is None else round_up(group, QUERIES)


def staged_words(size: int) -> int:
    """Returns the shared memory that a block needs."""
    return size // 4 * THREADS


def attend_pages(
    queries: Ref,
    locations: Ref,
    tables: PageTables,
    kv_cache: list[Pages],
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
    keys, values = kv_cache
    _, heads, size = queries.shape
    group = heads // keys.heads
    stride = query_stride(queries, tables, kv_cache)
    key_type = keys.operand(target)
    value_type = values.operand(target)
    # The loads that overlap: steps of 16 dimensions of keys, and dimensions of values. F32 takes twice the registers.
    steps = 2 if keys.type == "f32" else 4
    reach = 128 if values.type == "f32" else 256
    thread = thread_index()
    g, t = div_mod(thread & (WARP - 1), 4)
    # The row and the head of the lane's two queries, and of the warp's last.
    *lane_queries, last_query = (div_mod(jnp.minimum(first + i, end - 1), stride) for i in (g, g + 8, QUERIES - 1))
    positions = [load(locations, row, 8)[1] for row, _ in lane_queries]
    last_row, _ = last_query
    _, last_position = load(locations, last_row, 8)
    lane_heads = [row * heads + kv_head * group + jnp.minimum(head, group - 1) for row, head in lane_queries]

    def stage_queries(start: jax.Array, _: None) -> None:
        """Puts the queries in shared memory, since registers cannot hold them beside the sums.

        Each thread keeps its own, so no barrier is needed.
        """
        quads = [head * (size // 4) + 4 * start + t for head in lane_heads]
        loaded = [[load_floats(queries, quad, 4, skip=4 * step) for quad in quads] for step in range(4)]
        for step, q in enumerate(loaded):
            words = [pack_halves(row[i], row[i + 1], key_type) for i in (0, 2) for row in q]
            store(staged, start * THREADS + thread, words, skip=step * THREADS)

    def add_page(page: jax.Array, state: Any) -> Any:
        maxima, denominators, sums = state
        tile = tables.tile(keys, (last_row, sequence, last_position, kv_head), page, g, 4)

        def add_keys(start: jax.Array, scores: Any) -> Any:
            for step in (start + i for i in range(steps)):
                k = tile.key_operands(16 * step + 4 * t, key_type)
                q = load(staged, step * THREADS + thread, 16)
                scores = [mma(c, q, b, target, key_type) for c, b in zip(scores, k, strict=True)]
            return scores

        def update_softmax(r: int, old_max: jax.Array, denominator: jax.Array) -> Any:
            """Takes in the lane's scores for its query r, which are those of tokens 8t to 8t + 7."""
            last = positions[r] - page * PAGE - 8 * t
            masked = [jnp.where(i <= last, scores[i % 4][2 * r + i // 4], MASKED) for i in range(8)]
            new_max = warp_reduce(maximum, functools.reduce(maximum, masked, old_max), 4)
            weights = [exp2(score - new_max) for score in masked]
            decay = exp2(old_max - new_max)
            return weights, decay, new_max, fma(denominator, decay, ordered_sum(weights))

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

        scores = loop(0, opaque_bound(size // 16, first), steps, add_keys, [[np.float32(0)] * 4] * 4)
        by_query = map(update_softmax, range(2), maxima, denominators)
        weights, decays, maxima, denominators = map(list, zip(*by_query, strict=True))
        sums = [[x * decays[i // 2] for i, x in enumerate(c)] for c in sums]
        p = [pack_halves(each[i], each[i + 1], value_type) for i in range(0, 8, 2) for each in weights]
        for start in range(0, size, reach):
            starts = range(start, min(start + reach, size), 64)
            sums = loop(0, opaque_bound(8, first), 4, functools.partial(add_values, starts), sums)
        return maxima, denominators, sums

    loop(0, size // 16, 4, stage_queries)
    maxima = [np.float32(MASKED)] * 2
    denominators = [np.float32(0)] * 2
    sums: list[Any] = [[np.float32(0)] * 4] * (size // 8)
    end_page = div_mod(last_position, PAGE)[0] + 1
    maxima, denominators, sums = loop(part, end_page, parts, add_page, (maxima, denominators, sums))
    for r, head in enumerate(lane_heads):
        index = first + g + 8 * r
        is_real = index < end if stride == group else div_mod(index, stride)[1] < group
        fours = [
            (16 * start + 4 * t + quad, [sums[8 * start + 4 * (quad % 2) + i][2 * r + quad // 2] for i in range(4)])
            for start, quad in np.ndindex(size // 64, 4)
        ]
        yield Attended(is_real, head, maxima[r], warp_reduce(operator.add, denominators[r], 4), fours)
