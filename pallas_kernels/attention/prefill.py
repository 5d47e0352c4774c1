"""Attention on the tensor cores: for a prefill, and with the context split into parts for rows that decode."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.merging import HEADS_OF_A_WARP, Parts, merge
from pallas_kernels.attention.output import write_four
from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.softmax import QUERIES, Attended, attend_pages, query_stride, staged_words
from pallas_kernels.attention.tiles import Tables
from pallas_kernels.jobs import cut, own_job
from pallas_kernels.target import Target
from pallas_kernels.threads.control import WARPS, loop, own_warp, split, warp, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, store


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
    length, heads, size = queries.shape
    stride = query_stride(queries, tables, pools)
    jobs = cut(firsts * stride, ends * stride, QUERIES * WARPS, length * stride // (QUERIES * WARPS) + len(firsts))

    def attend_tensor_cores(
        queries: Ref, gates: Ref, places: Ref, jobs: Ref, tables: Tables, pools: Any, out: Ref, staged: Ref
    ) -> None:
        kv_head, sequence, block_first, end = own_job(jobs)
        first = block_first + QUERIES * own_warp()[0]

        def write(query: Attended) -> None:
            inverse = 1 / query.mass
            for quad, four in query.sums:
                write_four(out, gates, size, query.head, quad, [x * inverse for x in four])

        @when(first < end)
        def _() -> None:
            job = kv_head, sequence, first, end
            for query in attend_pages(queries, places, tables, pools, staged, job, 0, 1, target):
                when(query.is_real)(functools.partial(write, query))

    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32)
    inputs = [queries, gates, places, jobs, tables, pools]
    return launch(attend_tensor_cores, len(jobs) * pools[0].heads, inputs, [out], target, staged_words(size))[0]


@functools.partial(jax.jit, static_argnames=("warps", "target"))
def attend_split(
    queries: jax.Array,
    gates: jax.Array | None,
    places: jax.Array,
    firsts: jax.Array,
    ends: jax.Array,
    tables: Tables,
    pools: list[Pages],
    into: jax.Array | None,
    warps: int,
    target: Target,
) -> jax.Array:
    """Likewise for the leading rows, which `places` [rows, 2] covers. The other rows are those of `into`.

    Up to so many `warps` share a row's context. Neighbouring warps have the same pages for other queries, so a
    sequence's drafts read its KV cache from memory once.
    """
    length, heads, size = queries.shape
    kv_heads = pools[0].heads
    parts = max(1, min(warps // kv_heads, warps * HEADS_OF_A_WARP // heads))
    stride = query_stride(queries, tables, pools)
    jobs = cut(firsts * stride, ends * stride, QUERIES, len(places) * stride // QUERIES + len(firsts))
    job_count = (jobs[:, 1] < jobs[:, 2]).sum()
    parts_in_use = jnp.minimum(places[:, 1].max() // PAGE + 1, parts)
    counts = jnp.stack([job_count, job_count * kv_heads * parts_in_use])
    blocks = -(-target.attention_warps // WARPS)

    def attend_split(
        queries: Ref, places: Ref, jobs: Ref, counts: Ref, tables: Tables, pools: Any, found: Parts, staged: Ref
    ) -> None:
        index, lane = warp()
        job_count, items = load(counts, 0, 8)

        def write(query: Attended, part: jax.Array) -> None:
            place = query.head * parts + part
            when(lane & 3 == 0)(lambda: store(found.masses, place, [query.top, query.mass]))
            for quad, four in query.sums:
                store(found.sums, place * (size // 4) + quad, four)

        def attend_item(item: jax.Array, _carry: None) -> None:
            part, kv_head = split(jax.lax.div(item, job_count), kv_heads)
            sequence, first, end = load(jobs, jax.lax.rem(item, job_count), 16)[:3]
            job = kv_head, sequence, first, end

            @when(part * PAGE <= load(places, split(end - 1, stride)[0], 8)[1])
            def _() -> None:
                for query in attend_pages(queries, places, tables, pools, staged, job, part, parts, target):
                    when(query.is_real)(functools.partial(write, query, part))

        loop(index, items, blocks * WARPS, attend_item, None)

    shapes = Parts.shapes(len(places), heads, parts, size)
    inputs = [queries, places, jobs, counts, tables, pools]
    (found,) = launch(attend_split, blocks, inputs, [shapes], target, staged_words(size))
    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32) if into is None else into
    return merge(found, gates, places, None, out, target)
