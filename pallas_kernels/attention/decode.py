"""Attention in F32 without tensor cores: for an F32 KV cache, a sliding window, or rows that see later ones.

A warp serves all the query heads of one KV head, so each page is read once. It takes every so many pages of the
context, and a second kernel merges the warps' partial results in a fixed order.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.merging import HEADS_OF_A_WARP, Partials, first_page, merge
from pallas_kernels.attention.output import MASKED
from pallas_kernels.attention.pages import BLOCK, PAGE, Pages
from pallas_kernels.attention.tiles import PageTables
from pallas_kernels.target import Target, ceil_div, round_up
from pallas_kernels.threads.arithmetic import dot, exp2, fma, maximum, ordered_sum
from pallas_kernels.threads.control import div_mod, loop, shuffle, warp_in_grid, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, load_int, store
from pallas_kernels.threads.opcodes import WARP, WARPS


@functools.partial(jax.jit, static_argnames=("warps", "target"))
def attend_decode(
    queries: jax.Array,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array | None,
    tables: PageTables,
    kv_cache: list[Pages],
    into: jax.Array | None,
    warps: int,
    target: Target,
) -> jax.Array:
    """Attends for the leading rows, which `locations` [rows, 2] covers, and returns [T, heads * size].

    A row has about so many `warps`. It sees its sequence from its position in `firsts`, or from 0, up to its position
    in `locations`. The other rows are those of `into`.
    """
    length, heads, size = queries.shape
    rows = len(locations)
    kv_heads = kv_cache[0].heads
    # A team is the query heads that one warp serves.
    team_heads = max(count for count in range(1, HEADS_OF_A_WARP + 1) if heads // kv_heads % count == 0)
    teams = heads // team_heads
    lane_width = size // WARP  # the dimensions of a value that a lane sums
    parts = max(1, warps // teams)
    block_parts = min(parts, WARPS)

    def attend_in_parts(
        queries: Ref, locations: Ref, firsts: Ref, tables: PageTables, kv_cache: Any, partials: Partials
    ) -> None:
        """A block has some parts of one row. Its neighbours have the same of others, and may share its pages in L2."""
        keys, values = kv_cache
        index, lane = warp_in_grid()
        index, part_in_block = div_mod(index, block_parts)
        index, row = div_mod(index, rows)
        team, part = div_mod(index * block_parts + part_in_block, parts)
        sequence, position = load(locations, row, 8)
        start_page = first_page(firsts, row) + part
        first_head = row * heads + team * team_heads
        slice, octet = div_mod(lane, 4)  # of the dimensions, and of the page's tokens

        def add_page(page: jax.Array, state: Any) -> Any:
            kv_head, _ = div_mod(team, teams // kv_heads)
            tile = tables.tile(keys, (row, sequence, position, kv_head), page, octet, 8)
            last = position - page * PAGE

            def add_keys(start: jax.Array, scores: Any) -> Any:
                low = start + 4 * slice
                high = start + 4 * slice + BLOCK
                k = [[*a, *b] for a, b in zip(tile.key_floats(low), tile.key_floats(high), strict=True)]
                quad = (first_head * size + low) >> 2
                q = []
                for head in range(team_heads):
                    skip = head * size // 4
                    q.append(load_floats(queries, quad, 4, skip) + load_floats(queries, quad, 4, skip + BLOCK // 4))
                return [[dot(q[head], k[i], scores[head][i]) for i in range(8)] for head in range(team_heads)]

            def update_softmax(scores: Any, old_max: jax.Array, denominator: jax.Array, sums: Any) -> Any:
                scores = [
                    jnp.where(is_visible, warp_reduce(operator.add, score, lanes=8, stride=4), MASKED)
                    for is_visible, score in zip(visible, scores, strict=True)
                ]
                new_max = warp_reduce(maximum, functools.reduce(maximum, scores, old_max), 4)
                weights = [exp2(score - new_max) for score in scores]
                decay = exp2(old_max - new_max)
                return weights, new_max, fma(denominator, decay, ordered_sum(weights)), [sum * decay for sum in sums]

            def add_values(octet: jax.Array, sums: Any) -> Any:
                runs = [values.run(tile.locate(8 * octet + i), lane * lane_width, lane_width) for i in range(8)]
                v = list(zip(*map(values.floats, runs), strict=True))
                p = [[shuffle(weight, octet) for weight in of_head] for of_head in weights]
                return [[dot(p[head], v[i], sums[head][i]) for i in range(lane_width)] for head in range(team_heads)]

            scores = loop(0, size, 2 * BLOCK, add_keys, [[np.float32(0)] * 8] * team_heads)
            visible = [8 * octet + i <= last for i in range(8)]
            if firsts is not None:
                first = load_int(firsts, row) - page * PAGE
                visible = [is_visible & (8 * octet + i >= first) for i, is_visible in enumerate(visible)]
            by_head = map(update_softmax, scores, *state)
            weights, maxima, denominators, sums = map(list, zip(*by_head, strict=True))
            return maxima, denominators, loop(0, 4, 1, add_values, sums)

        @when((team < teams) & (start_page * PAGE <= position))
        def _() -> None:
            maxima = [np.float32(MASKED)] * team_heads
            denominators = [np.float32(0)] * team_heads
            sums = [[np.float32(0)] * lane_width] * team_heads
            end_page = div_mod(position, PAGE)[0] + 1
            state = loop(start_page, end_page, parts, add_page, (maxima, denominators, sums))
            step = min(lane_width, 4)
            pieces = lane_width // step
            for head, (head_max, denominator, head_sums) in enumerate(zip(*state, strict=True)):
                index = (first_head + head) * parts + part
                is_first_lane = lane == 0
                statistics = [head_max, warp_reduce(operator.add, denominator, 4)]
                when(is_first_lane)(functools.partial(store, partials.statistics, index, statistics))
                for i in range(pieces):
                    store(partials.sums, (index * WARP + lane) * pieces, head_sums[i * step : (i + 1) * step], skip=i)

    blocks = ceil_div(round_up(teams * parts, block_parts) * rows, WARPS)
    shapes = Partials.shapes(rows, heads, parts, size)
    (partials,) = launch(attend_in_parts, blocks, [queries, locations, firsts, tables, kv_cache], [shapes], target)
    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32) if into is None else into
    return merge(partials, gates, locations, firsts, out, target)
