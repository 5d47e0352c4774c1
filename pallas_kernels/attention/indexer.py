"""The indexer of sparse attention: it keeps a key for each group of tokens, and scores those for each row.

Its cache is `keys` [pages, size, a page's groups] and `parts` [pages, a page's groups, a group's tokens, size], in F16
or F32. A group's parts are the raw keys of all tokens but its last, and then the RoPE angles of its first.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.pages import PAGE
from pallas_kernels.attention.rope import Rope, Vector, floats_from, normalised, rotated
from pallas_kernels.attention.tiles import PageTables
from pallas_kernels.target import Target, ceil_div, round_up
from pallas_kernels.threads.arithmetic import as_float, dot, from_half, maximum, to_half
from pallas_kernels.threads.control import block_index, div_mod, loop, thread_index, warp_in_grid, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_float, load_floats, load_int, store
from pallas_kernels.threads.opcodes import THREADS, WARP, WARPS

SCORE_RUN = 16  # a row of scores is a multiple of this long
# A thread sums the products of so many heads and groups at a time.
_HEADS = 4
_GROUPS = 8
_BLOCKS = 1024  # enough thread blocks to fill a GPU


@functools.partial(jax.jit, static_argnames=("epsilons", "interleaved", "target"))
def store_index(
    qk: list[jax.Array | None],
    norms: list[jax.Array | None],
    angles: jax.Array,
    locations: jax.Array,
    tables: PageTables,
    cache: list[jax.Array],
    epsilons: tuple[float, float],
    interleaved: bool,
    target: Target,
) -> tuple[jax.Array | None, list[jax.Array]]:
    """Stores the keys k [T, size], and returns any queries for q [T, heads * size] and the cache.

    The other arguments are as for `store_kv`.
    """
    q, k = qk
    keys, parts = cache
    query_norm, key_norm = norms
    query_epsilon, key_epsilon = epsilons
    rows = len(locations)
    pairs = angles.shape[2]
    _, page_groups, group_size, size = parts.shape
    heads = 0 if q is None else q.shape[1] // size

    def for_row_in_use(locations: Ref, tables: PageTables, row: jax.Array, action: Callable[..., None]) -> None:
        """Calls `action` with the row's page, its group's index in the page, and its own index in the group."""
        sequence, position = load(locations, jnp.minimum(row, rows - 1), 8)
        page, token = div_mod(position, PAGE)
        when((row < rows) & (position >= 0))(lambda: action(tables.page(sequence, page), *div_mod(token, group_size)))

    def store_parts(qk: Any, norm: Ref, angles: Ref, locations: Ref, tables: PageTables, out: Ref, parts: Ref) -> None:
        """A row has a warp for each query head, and one more for its key."""
        q, k = qk
        warp, lane = warp_in_grid()
        row, head = div_mod(warp, heads + 1)
        rope = Rope(pairs, interleaved, floats_from(angles, row * 2 * pairs))

        def write(page: jax.Array, group: jax.Array, token: jax.Array) -> None:
            group_start = (page * PAGE + group * group_size) * size
            query_start = (row * heads + head) * size

            def write_query() -> None:
                query = rotated(normalised(floats_from(q, query_start), size, norm, query_epsilon, lane), rope)
                _copy(query, size, out, query_start, lane)

            def write_key() -> None:
                _copy(floats_from(k, row * size), size, parts, group_start + token * size, lane)

            def write_angles() -> None:
                _copy(rope.angles, 2 * pairs, parts, group_start + (group_size - 1) * size, lane)

            if heads:
                when(head < heads)(write_query)
            when((head == heads) & (token < group_size - 1))(write_key)
            when((head == heads) & (token == 0))(write_angles)

        for_row_in_use(locations, tables, row, write)

    def store_group_keys(k: Ref, norm: Ref, locations: Ref, tables: PageTables, parts: Ref, keys: Ref) -> None:
        """The warp of a group's last token stores the group's key: the mean, normalised and rotated."""
        row, lane = warp_in_grid()

        def write(page: jax.Array, group: jax.Array, token: jax.Array) -> None:
            def part(token: Any, dimension: jax.Array) -> jax.Array:
                return _read(parts, (page * PAGE + group * group_size + token) * size + dimension, 1)[0]

            def mean(dimension: jax.Array) -> jax.Array:
                earlier = loop(0, group_size - 1, 1, lambda token, sum: sum + part(token, dimension), np.float32(0))
                return (earlier + load_float(k, row * size + dimension)) / group_size

            @when(token == group_size - 1)
            def _() -> None:
                rope = Rope(pairs, interleaved, functools.partial(part, group_size - 1))
                key = rotated(normalised(mean, size, norm, key_epsilon, lane), rope)
                _copy(key, size, keys, page * size * page_groups + group, lane, step=page_groups)

        for_row_in_use(locations, tables, row, write)

    out = jax.ShapeDtypeStruct((rows, heads, size), jnp.float32) if heads else None
    blocks = ceil_div(rows * (heads + 1), WARPS)
    queries, parts = launch(store_parts, blocks, [qk, query_norm, angles, locations, tables], [out, parts], target)
    (keys,) = launch(store_group_keys, ceil_div(rows, WARPS), [k, key_norm, locations, tables, parts], [keys], target)
    return queries, [keys, parts]


@functools.partial(jax.jit, static_argnames="target")
def score_groups(
    queries: jax.Array, sequences: jax.Array, counts: jax.Array, tables: PageTables, keys: jax.Array, target: Target
) -> jax.Array:
    """Scores queries [T, heads, size] as [T, all groups of a page table], undefined after each row's count of groups.

    A thread has a run of a few neighbouring groups, so that no sum crosses threads.
    """
    rows, heads, size = queries.shape
    page_groups = keys.shape[2]
    run_groups = min(_GROUPS, page_groups)
    page_runs = page_groups // run_groups
    width = round_up(tables.pages.shape[1] * page_groups, SCORE_RUN)
    row_blocks = min(ceil_div(_BLOCKS, rows), ceil_div(width, run_groups * THREADS))

    def score_runs(queries: Ref, sequences: Ref, counts: Ref, tables: PageTables, keys: Ref, out: Ref) -> None:
        part, row = div_mod(block_index(), rows)
        sequence = load_int(sequences, row)
        count = load_int(counts, row)

        def score_run(run: jax.Array, _: None) -> None:
            page, run_in_page = div_mod(run, page_runs)
            start = tables.page(sequence, page) * size * page_runs + run_in_page

            def add_heads(first: jax.Array, scores: Any) -> Any:
                head_starts = [(row * heads + jnp.minimum(first + h, heads - 1)) * (size // 4) for h in range(_HEADS)]

                def add_four(quad: jax.Array, sums: Any) -> Any:
                    dimensions = [
                        _read(keys, start + 4 * quad * page_runs, run_groups, i * page_runs) for i in range(4)
                    ]
                    k = zip(*dimensions, strict=True)
                    q = [load_floats(queries, head_start + quad, 4) for head_start in head_starts]
                    return [[dot(q[h], key, sums[i][h]) for h in range(_HEADS)] for i, key in enumerate(k)]

                sums = loop(0, size // 4, 1, add_four, [[np.float32(0)] * _HEADS] * run_groups)
                for h in range(_HEADS):
                    rectified = [jnp.where(first + h < heads, maximum(group[h], np.float32(0)), 0) for group in sums]
                    scores = [score + x for score, x in zip(scores, rectified, strict=True)]
                return scores

            scores = loop(0, heads, _HEADS, add_heads, [np.float32(0)] * run_groups)
            step = min(run_groups, 4)
            pieces = run_groups // step
            for i in range(pieces):
                store(out, (row * (width // run_groups) + run) * pieces, scores[i * step : (i + 1) * step], skip=i)

        first_run = part * THREADS + thread_index()
        runs, _ = div_mod(count + run_groups - 1, run_groups)
        loop(first_run, runs, row_blocks * THREADS, score_run)

    out = jax.ShapeDtypeStruct((rows, width), jnp.float32)
    return launch(score_runs, rows * row_blocks, [queries, sequences, counts, tables, keys], [out], target)[0]


def _read(buffer: Ref, index: jax.Array, count: int, skip: int = 0) -> list[jax.Array]:
    """Loads piece `index + skip`, of so many F16 or F32 numbers."""
    words = load(buffer, index, count * buffer.dtype.itemsize, skip)
    if buffer.dtype == jnp.float16:
        return [from_half(words[i // 2], i % 2) for i in range(count)]
    return list(map(as_float, words))


def _copy(vector: Vector, count: int, buffer: Ref, start: jax.Array, lane: jax.Array, step: int = 1) -> None:
    """Stores a vector's first `count` numbers, `step` apart, as a warp."""

    def write(i: jax.Array, _: None) -> None:
        value = to_half(vector(i)) if buffer.dtype == jnp.float16 else vector(i)
        store(buffer, start + i * step, [value], size=buffer.dtype.itemsize)

    loop(lane, count, WARP, write)
