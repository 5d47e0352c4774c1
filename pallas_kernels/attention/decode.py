"""Attention in F32 without tensor cores: for an F32 KV cache, a window, or rows that see later ones.

A warp serves all the query heads of one KV head, so each page is read once. It takes every so many pages of the
context, and a second kernel merges the warps' parts in a fixed order.
"""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.merging import HEADS_OF_A_WARP, Parts, first_page, merge
from pallas_kernels.attention.output import UNSEEN
from pallas_kernels.attention.pages import BLOCK, PAGE, Pages
from pallas_kernels.attention.tiles import Tables
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, exp2, fma, larger, total
from pallas_kernels.threads.control import WARP, WARPS, across, loop, shuffle, split, warp, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, store


@functools.partial(jax.jit, static_argnames=("warps", "target"))
def attend_few(
    queries: jax.Array,
    gates: jax.Array | None,
    places: jax.Array,
    firsts: jax.Array | None,
    tables: Tables,
    pools: list[Pages],
    into: jax.Array | None,
    warps: int,
    target: Target,
) -> jax.Array:
    """For the leading rows that `places` [rows, 2] names, with about so many `warps` each -> [T, heads * size].

    A row sees its sequence from its position in `firsts`, or from 0, to that in `places`. The other rows are those of
    `into`.
    """
    (length, heads, size), rows, kv_heads = queries.shape, len(places), pools[0].heads
    together = max(n for n in range(1, HEADS_OF_A_WARP + 1) if heads // kv_heads % n == 0)
    teams, width = heads // together, size // WARP
    parts = max(1, warps // teams)
    abreast = min(parts, WARPS)

    def attend_in_parts(queries: Ref, places: Ref, firsts: Ref, tables: Tables, pools: Any, found: Parts) -> None:
        """A block has some parts of one row. Its neighbours have the same of others, and may share its pages in L2."""
        (index, lane), (keys, values) = warp(), pools
        index, within = split(index, abreast)
        index, row = split(index, rows)
        team, part = split(index * abreast + within, parts)
        (sequence, position), own_first = load(places, row, 8), first_page(firsts, row) + part
        first_head, (slice, octet) = row * heads + team * together, split(lane, 4)

        def add_page(page: jax.Array, state: Any) -> Any:
            tile = tables.tile(keys, (row, sequence, position, split(team, teams // kv_heads)[0]), page, octet, 8)
            last = position - page * PAGE

            def add_keys(start: jax.Array, scores: Any) -> Any:
                dimensions = [start + 4 * slice, start + 4 * slice + BLOCK]
                k = [[*low, *high] for low, high in zip(*map(tile.key_floats, dimensions), strict=True)]
                quad = (first_head * size + dimensions[0]) >> 2
                q = [
                    [x for i in (0, BLOCK) for x in load_floats(queries, quad, 4, (h * size + i) // 4)]
                    for h in range(together)
                ]
                return [[dot(q[h], k[i], scores[h][i]) for i in range(8)] for h in range(together)]

            def soften(scores: Any, top: jax.Array, mass: jax.Array, sums: Any) -> Any:
                scores = [jnp.where(seen[i], across(operator.add, x, 8, 4), UNSEEN) for i, x in enumerate(scores)]
                new_top = across(larger, functools.reduce(larger, scores, top), 4)
                weights, decay = [exp2(score - new_top) for score in scores], exp2(top - new_top)
                return weights, new_top, fma(mass, decay, total(weights)), [x * decay for x in sums]

            def add_values(eight: jax.Array, sums: Any) -> Any:
                runs = [values.run(tile.locate(8 * eight + i), lane * width, width) for i in range(8)]
                v = list(zip(*map(values.floats, runs), strict=True))
                p = [[shuffle(weight, eight) for weight in own] for own in weights]
                return [[dot(p[h], v[i], sums[h][i]) for i in range(width)] for h in range(together)]

            scores = loop(0, size, 2 * BLOCK, add_keys, [[np.float32(0)] * 8] * together)
            seen = [8 * octet + i <= last for i in range(8)]
            if firsts is not None:
                hidden = load(firsts, row)[0] - page * PAGE
                seen = [before & (8 * octet + i >= hidden) for i, before in enumerate(seen)]
            weights, tops, masses, sums = map(list, zip(*map(soften, scores, *state), strict=True))
            return tops, masses, loop(0, 4, 1, add_values, sums)

        @when((team < teams) & (own_first * PAGE <= position))
        def _() -> None:
            start = tuple([x] * together for x in (np.float32(UNSEEN), np.float32(0), [np.float32(0)] * width))
            state = loop(own_first, split(position, PAGE)[0] + 1, parts, add_page, start)
            for h, (top, mass, own) in enumerate(zip(*state, strict=True)):
                place, step = (first_head + h) * parts + part, min(width, 4)
                when(lane == 0)(functools.partial(store, found.masses, place, [top, across(operator.add, mass, 4)]))
                for i in range(width // step):
                    store(found.sums, (place * WARP + lane) * (width // step), own[i * step : (i + 1) * step], skip=i)

    blocks = math.ceil(math.ceil(teams * parts / abreast) * abreast * rows / WARPS)
    shapes = Parts.shapes(rows, heads, parts, size)
    (found,) = launch(attend_in_parts, blocks, [queries, places, firsts, tables, pools], [shapes], target)
    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32) if into is None else into
    return merge(found, gates, places, firsts, out, target)
