"""Attention for a prefill, on the tensor cores.

A warp has 16 queries of one KV head, each a token and one of its heads, and keeps a running softmax over the pages
that they may see. Tokens and dimensions are dealt to the lanes in whatever order lets each read runs of memory.
Where each token has a list of its own, a warp's queries are all of one token.
"""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.output import UNSEEN, write_four
from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.tiles import Tables
from pallas_kernels.jobs import cut, own_job
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import exp2, fma, larger, mma, pair, total
from pallas_kernels.threads.control import THREADS, WARPS, across, loop, own_warp, rolled, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, store


@functools.partial(jax.jit, static_argnames="target")
def attend_tensor(
    queries: jax.Array,
    gates: jax.Array | None,
    places: jax.Array,
    firsts: jax.Array,
    ends: jax.Array,
    tables: Tables,
    pools: list[Pages],
    target: Target,
) -> jax.Array:
    """For each sequence's rows from `firsts` up to `ends` -> [T, heads * size], undefined in the other rows."""
    (length, heads, size), kv_heads = queries.shape, pools[0].heads
    # The loads that overlap: steps of 16 dimensions of keys, and dimensions of values. F32 takes twice the registers.
    group, steps, reach = heads // kv_heads, 2 if pools[0].type == "f32" else 4, 128 if pools[1].type == "f32" else 256
    stride = group if tables.lists is None else -(-group // 16) * 16  # from one token's queries to the next one's
    key_type, value_type = (pool.operand(target) for pool in pools)
    jobs = cut(firsts * stride, ends * stride, 16 * WARPS, length * stride // (16 * WARPS) + len(firsts))

    def attend_tensor_cores(
        queries: Ref, gates: Ref, places: Ref, jobs: Ref, tables: Tables, pools: Any, out: Ref, staged: Ref
    ) -> None:
        (kv_head, sequence, first, end), me, (keys, values) = own_job(jobs), thread(), pools
        warp, lane = own_warp()
        (g, t), first = split(lane, 4), first + 16 * warp

        def stage_queries(step: jax.Array, own_heads: list[jax.Array]) -> list[jax.Array]:
            """Registers cannot hold the queries beside the sums. Each thread keeps its own, so no barrier is needed."""
            q = [load_floats(queries, head * (size // 4) + 4 * step + t, 4) for head in own_heads]
            store(staged, step * THREADS + me, [pair(row[i], row[i + 1], key_type) for i in (0, 2) for row in q])
            return own_heads

        def add_page(row: jax.Array, positions: list[jax.Array], page: jax.Array, state: Any) -> Any:
            tile = tables.tile(keys, (row, sequence, positions[2], kv_head), page, g, 4)

            def add_keys(start: jax.Array, scores: Any) -> Any:
                for step in (start + i for i in range(steps)):
                    k, q = tile.key_operands(16 * step + 4 * t, key_type), load(staged, step * THREADS + me, 16)
                    scores = [mma(c, q, b, target, key_type) for c, b in zip(scores, k, strict=True)]
                return scores

            def soften(r: int, top: jax.Array, mass: jax.Array) -> Any:
                """The lane has the scores of tokens 8t to 8t + 7."""
                last = positions[r] - page * PAGE - 8 * t
                own = [jnp.where(i <= last, scores[i % 4][2 * r + i // 4], UNSEEN) for i in range(8)]
                new_top = across(larger, functools.reduce(larger, own, top), 4)
                weights, decay = [exp2(score - new_top) for score in own], exp2(top - new_top)
                return weights, decay, new_top, fma(mass, decay, total(weights))

            scores = loop(0, rolled(size // 16, first), steps, add_keys, [[np.float32(0)] * 4] * 4)
            weights, decays, tops, masses = map(list, zip(*map(soften, range(2), *state[:2]), strict=True))
            sums = [[x * decays[i // 2] for i, x in enumerate(c)] for c in state[2]]
            p = [pair(own[i], own[i + 1], value_type) for i in range(0, 8, 2) for own in weights]

            def add_values(starts: range, four: jax.Array, sums: list[Any]) -> list[Any]:
                tokens = [tile.locate(8 * t + four + i) for i in range(4)]
                a, sums = [jnp.where(four == 0, p[i], p[4 + i]) for i in range(4)], list(sums)
                for start in starts:
                    v = [values.run(token, start + 8 * g, 8) for token in tokens]
                    operands = zip(values.pairs(*v[:2], value_type), values.pairs(*v[2:], value_type), strict=True)
                    for i, b in enumerate(operands, start // 8):
                        sums[i] = mma(sums[i], a, b, target, value_type)
                return sums

            for start in range(0, size, reach):
                starts = range(start, min(start + reach, size), 64)
                sums = loop(0, rolled(8, first), 4, functools.partial(add_values, starts), sums)
            return tops, masses, sums

        def write(r: int, head: jax.Array, inverse: jax.Array, sums: Any) -> None:
            for start, quad in np.ndindex(size // 64, 4):
                four = [sums[8 * start + 4 * (quad % 2) + i][2 * r + quad // 2] * inverse for i in range(4)]
                write_four(out, gates, size, head, 16 * start + 4 * t + quad, four)

        @when(first < end)
        def _() -> None:
            # The lane's two queries, and the warp's last.
            own = [split(jnp.minimum(first + index, end - 1), stride) for index in (g, g + 8, 15)]
            positions = [load(places, row, 8)[1] for row, _ in own]
            own_heads = [row * heads + kv_head * group + jnp.minimum(head, group - 1) for row, head in own[:2]]
            loop(0, size // 16, 1, stage_queries, own_heads)
            start = [np.float32(UNSEEN)] * 2, [np.float32(0)] * 2, [[np.float32(0)] * 4] * (size // 8)
            pages = split(positions[2], PAGE)[0] + 1
            _, masses, sums = loop(0, pages, 1, functools.partial(add_page, own[2][0], positions), start)
            for r, (head, mass) in enumerate(zip(own_heads, masses, strict=True)):
                inverse = 1 / across(operator.add, mass, 4)
                index = first + g + 8 * r
                is_real = index < end if stride == group else split(index, stride)[1] < group
                when(is_real)(functools.partial(write, r, head, inverse, sums))

    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32)
    inputs = [queries, gates, places, jobs, tables, pools]
    return launch(attend_tensor_cores, len(jobs) * kv_heads, inputs, [out], target, shared=size // 4 * THREADS)[0]
