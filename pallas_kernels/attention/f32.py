"""Attention in F32 without tensor cores: for an F32 KV cache, a sliding window, or rows that see later ones.

A warp fills one slot of one row, for all the query heads of one KV head, so each page is read once for a row. The
pages of a sliding window are dealt out to the parts from the window's first page on.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.merging import merge, seen_pages
from pallas_kernels.attention.pages import BLOCK, PAGE, Pages
from pallas_kernels.attention.parts import EMPTY, MASKED, TEAM_HEADS, Partials, Split, Statistics, add_to_slot, combine
from pallas_kernels.attention.tiles import PageTables
from pallas_kernels.target import Target, ceil_div, round_up
from pallas_kernels.threads.arithmetic import dot, exp2, fma, maximum, ordered_sum
from pallas_kernels.threads.control import div_mod, loop, opaque_bound, shuffle, warp_in_grid, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, load_int, store
from pallas_kernels.threads.opcodes import WARP, WARPS

_MOST_SUMS = 6 * 256  # of a warp, for its registers


@functools.partial(jax.jit, static_argnames=("split", "target"))
def attend_f32(
    queries: jax.Array,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array | None,
    tables: PageTables,
    kv_cache: list[Pages],
    split: Split,
    target: Target,
) -> jax.Array:
    """Returns [T, heads * size]. The `split` must have stripes of one page.

    A row sees its sequence from its position in `firsts`, or from 0, up to its position in `locations` [T, 2].
    """
    assert split.stripe == 1
    rows, heads, size = queries.shape
    kv_heads = kv_cache[0].heads
    # A team is the query heads that one warp serves.
    most_heads = min(TEAM_HEADS, _MOST_SUMS // size)
    team_heads = max(count for count in range(1, most_heads + 1) if heads // kv_heads % count == 0)
    teams = heads // team_heads
    lane_width = size // WARP  # the dimensions of a value that a lane sums
    piece_width = min(lane_width, 4)
    lane_pieces = lane_width // piece_width
    block_slots = min(split.slots, WARPS)

    def attend_in_parts(
        queries: Ref, locations: Ref, firsts: Ref, tables: PageTables, kv_cache: Any, partials: Partials
    ) -> None:
        """A block has some slots of one row. Its neighbours have the same of others, and may share its pages in L2."""
        keys, values = kv_cache
        index, lane = warp_in_grid()
        index, slot_in_block = div_mod(index, block_slots)
        index, row = div_mod(index, rows)
        team, slot = div_mod(index * block_slots + slot_in_block, split.slots)
        sequence, position = load(locations, row, 8)
        first_page, end_page = seen_pages(firsts, row, position)
        first_part = slot * split.slot_parts
        end_part = jnp.minimum(first_part + split.slot_parts, split.parts_in_use(end_page - first_page))
        first_head = row * heads + team * team_heads
        slice, octet = div_mod(lane, 4)  # of the dimensions, and of the page's tokens

        def head_slot(head: Any) -> jax.Array:
            return (first_head + head) * split.slots + slot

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
                dimension = lane * lane_width
                runs = [values.run(tile.locate(8 * octet + i), dimension, lane_width) for i in range(8)]
                v = list(zip(*(values.floats(run, dimension, lane_width) for run in runs), strict=True))
                p = [[shuffle(weight, octet) for weight in of_head] for of_head in weights]
                return [[dot(p[head], v[i], sums[head][i]) for i in range(lane_width)] for head in range(team_heads)]

            scores = loop(0, opaque_bound(size, position), 2 * BLOCK, add_keys, [[np.float32(0)] * 8] * team_heads)
            visible = [8 * octet + i <= last for i in range(8)]
            if firsts is not None:
                first = load_int(firsts, row) - page * PAGE
                visible = [is_visible & (8 * octet + i >= first) for i, is_visible in enumerate(visible)]
            by_head = map(update_softmax, scores, *state)
            weights, maxima, denominators, sums = map(list, zip(*by_head, strict=True))
            return maxima, denominators, loop(0, opaque_bound(4, position), 1, add_values, sums)

        def add_part(part: jax.Array, lane_total: Statistics) -> Statistics:
            """To save registers, lane h keeps the slot's statistics for head h."""
            maxima = [EMPTY.max_score] * team_heads
            denominators = [EMPTY.denominator] * team_heads
            sums = [[np.float32(0)] * lane_width] * team_heads
            state = loop(first_page + part, end_page, split.parts, add_page, (maxima, denominators, sums))
            for head, (max_score, denominator, head_sums) in enumerate(zip(*state, strict=True)):
                statistics = Statistics(max_score, warp_reduce(operator.add, denominator, 4))
                total, add = combine(Statistics(*(shuffle(x, np.int32(head)) for x in lane_total)), statistics)
                lane_total = jax.tree.map(functools.partial(jnp.where, lane == head), total, lane_total)
                pieces = {i: head_sums[i * piece_width : (i + 1) * piece_width] for i in range(lane_pieces)}
                add_to_slot(partials.sums, (head_slot(head) * WARP + lane) * lane_pieces, pieces, add, part, split)
            return lane_total

        @when((team < teams) & (position >= 0) & (first_part < end_part))
        def _() -> None:
            lane_total = loop(first_part, end_part, 1, add_part, EMPTY)
            when(lane < team_heads)(lambda: store(partials.statistics, head_slot(lane), lane_total))

    blocks = ceil_div(round_up(teams * split.slots, block_slots) * rows, WARPS)
    shapes = Partials.shapes(rows, heads, split.slots, size)
    (partials,) = launch(attend_in_parts, blocks, [queries, locations, firsts, tables, kv_cache], [shapes], target)
    return merge(partials, gates, locations, firsts, split, target)
