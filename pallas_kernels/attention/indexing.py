"""The indexer of sparse attention: a key for each group of tokens, and each row's scores for those.

The index is `keys` [pages, size, a page's groups] and `parts` [pages, a page's groups, a group's tokens, size], in
F16 or F32. A group's parts are the raw keys of all tokens but its last, then the angles of its first.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.pages import PAGE
from pallas_kernels.attention.tiles import Tables
from pallas_kernels.attention.turning import Numbers, Turns, floats_from, normalised, rotated
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, larger, narrow, widen
from pallas_kernels.threads.control import THREADS, WARP, WARPS, block, loop, split, thread, warp, when
from pallas_kernels.threads.instruction import as_float
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, store

SCORE_RUN = 16  # a row of scores is a multiple of this long
_HEADS, _GROUPS = 4, 8  # whose products a thread sums at a time
_BLOCKS = 1024  # enough to fill a GPU


@functools.partial(jax.jit, static_argnames=("epsilons", "interleaved", "target"))
def index_rows(
    qk: list[jax.Array | None],
    norms: list[jax.Array | None],
    angles: jax.Array,
    places: jax.Array,
    tables: Tables,
    index: list[jax.Array],
    epsilons: tuple[float, float],
    interleaved: bool,
    target: Target,
) -> tuple[jax.Array | None, list[jax.Array]]:
    """q [T, heads * size] and k [T, size], with the rest as for `store_rows` -> any queries, and the index."""
    (q, k), (keys, parts), rows, pairs = qk, index, len(places), angles.shape[2]
    _, page_groups, group, size = parts.shape
    heads = 0 if q is None else q.shape[1] // size

    def locate(places: Ref, tables: Tables, row: jax.Array, action: Any) -> None:
        """Acts on a row in use, with its page, its group's place there, and its own place in the group."""
        sequence, position = load(places, jnp.minimum(row, rows - 1), 8)
        page, token = split(position, PAGE)
        when((row < rows) & (position >= 0))(lambda: action(tables.page(sequence, page), *split(token, group)))

    def store_parts(qk: Any, norm: Ref, angles: Ref, places: Ref, tables: Tables, out: Ref, parts: Ref) -> None:
        number, lane = warp()
        row, head = split(number, heads + 1)
        turns = Turns(pairs, interleaved, floats_from(angles, row * 2 * pairs))

        def write(page: jax.Array, place: jax.Array, within: jax.Array) -> None:
            first, start = (page * PAGE + place * group) * size, (row * heads + head) * size

            def write_query() -> None:
                query = rotated(normalised(floats_from(qk[0], start), size, norm, epsilons[0], lane), turns)
                _copy(query, size, out, start, lane)

            if heads:
                when(head < heads)(write_query)
            when((head == heads) & (within < group - 1))(
                lambda: _copy(floats_from(qk[1], row * size), size, parts, first + within * size, lane)
            )
            when((head == heads) & (within == 0))(
                lambda: _copy(turns.angles, 2 * pairs, parts, first + (group - 1) * size, lane)
            )

        locate(places, tables, row, write)

    def store_group_keys(k: Ref, norm: Ref, places: Ref, tables: Tables, parts: Ref, keys: Ref) -> None:
        row, lane = warp()

        def write(page: jax.Array, place: jax.Array, within: jax.Array) -> None:
            def part(token: Any, dimension: jax.Array) -> jax.Array:
                return _read(parts, (page * PAGE + place * group + token) * size + dimension, 1)[0]

            def mean(dimension: jax.Array) -> jax.Array:
                earlier = loop(0, group - 1, 1, lambda token, sum: sum + part(token, dimension), np.float32(0))
                return (earlier + load_floats(k, row * size + dimension)[0]) / group

            @when(within == group - 1)
            def _() -> None:
                turns = Turns(pairs, interleaved, functools.partial(part, group - 1))
                key = rotated(normalised(mean, size, norm, epsilons[1], lane), turns)
                _copy(key, size, keys, page * size * page_groups + place, lane, page_groups)

        locate(places, tables, row, write)

    out = jax.ShapeDtypeStruct((rows, heads, size), jnp.float32) if heads else None
    inputs = [qk, norms[0], angles, places, tables]
    queries, parts = launch(store_parts, -(-rows * (heads + 1) // WARPS), inputs, [out, parts], target)
    (keys,) = launch(store_group_keys, -(-rows // WARPS), [k, norms[1], places, tables, parts], [keys], target)
    return queries, [keys, parts]


@functools.partial(jax.jit, static_argnames="target")
def score_groups(
    queries: jax.Array, sequences: jax.Array, counts: jax.Array, tables: Tables, keys: jax.Array, target: Target
) -> jax.Array:
    """queries [T, heads, size] -> [T, all groups of a table], undefined after each row's count of groups.

    A thread has a few neighbouring groups, so that no sum crosses threads.
    """
    (rows, heads, size), page_groups = queries.shape, keys.shape[2]
    run, width = min(_GROUPS, page_groups), -(-tables.pages.shape[1] * page_groups // SCORE_RUN) * SCORE_RUN
    runs, blocks = page_groups // run, min(-(-_BLOCKS // rows), -(-width // (run * THREADS)))

    def score_runs(queries: Ref, sequences: Ref, counts: Ref, tables: Tables, keys: Ref, out: Ref) -> None:
        part, row = split(block(), rows)
        (sequence,), (count,) = load(sequences, row), load(counts, row)

        def score_run(number: jax.Array, _: None) -> None:
            page, within = split(number, runs)
            start = tables.page(sequence, page) * size * runs + within

            def add_heads(first: jax.Array, scores: Any) -> Any:
                own = [(row * heads + jnp.minimum(first + h, heads - 1)) * (size // 4) for h in range(_HEADS)]

                def add_four(quad: jax.Array, sums: Any) -> Any:
                    k = zip(*(_read(keys, start + 4 * quad * runs, run, i * runs) for i in range(4)), strict=True)
                    q = [load_floats(queries, head + quad, 4) for head in own]
                    return [[dot(q[h], key, sums[i][h]) for h in range(_HEADS)] for i, key in enumerate(k)]

                sums = loop(0, size // 4, 1, add_four, [[np.float32(0)] * _HEADS] * run)
                for h in range(_HEADS):
                    found = [jnp.where(first + h < heads, larger(each[h], np.float32(0)), 0) for each in sums]
                    scores = [score + x for score, x in zip(scores, found, strict=True)]
                return scores

            scores, step = loop(0, heads, _HEADS, add_heads, [np.float32(0)] * run), min(run, 4)
            for i in range(run // step):
                store(out, (row * (width // run) + number) * (run // step), scores[i * step : (i + 1) * step], skip=i)

        loop(part * THREADS + thread(), split(count + run - 1, run)[0], blocks * THREADS, score_run, None)

    out = jax.ShapeDtypeStruct((rows, width), jnp.float32)
    return launch(score_runs, rows * blocks, [queries, sequences, counts, tables, keys], [out], target)[0]


def _read(buffer: Ref, index: jax.Array, count: int, skip: int = 0) -> list[jax.Array]:
    """Piece `index + skip`, of so many numbers."""
    words = load(buffer, index, count * buffer.dtype.itemsize, skip)
    return [widen(words[i // 2], i % 2) if buffer.dtype == jnp.float16 else as_float(words[i]) for i in range(count)]


def _copy(numbers: Numbers, count: int, buffer: Ref, start: jax.Array, lane: jax.Array, step: int = 1) -> None:
    def write(i: jax.Array, _: None) -> None:
        value = narrow(numbers(i)) if buffer.dtype == jnp.float16 else numbers(i)
        store(buffer, start + i * step, [value], size=buffer.dtype.itemsize)

    loop(lane, count, WARP, write, None)
