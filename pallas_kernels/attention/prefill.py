"""Attention on the tensor cores: for a prefill, and with the context split into parts for rows that decode."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.merging import HEADS_OF_A_WARP, Partials, merge
from pallas_kernels.attention.output import store_output
from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.softmax import QUERIES, Attended, attend_pages, query_stride, staged_words
from pallas_kernels.attention.tiles import PageTables
from pallas_kernels.jobs import block_job, count_jobs, load_job, make_jobs
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.control import div_mod, loop, warp_in_block, warp_in_grid, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, store
from pallas_kernels.threads.opcodes import WARPS


@functools.partial(jax.jit, static_argnames="target")
def attend_prefill(
    queries: jax.Array,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array,
    ends: jax.Array,
    tables: PageTables,
    kv_cache: list[Pages],
    target: Target,
) -> jax.Array:
    """Attends for each sequence's rows from `firsts` up to `ends`.

    It returns [T, heads * size], which is undefined in the other rows.
    """
    length, heads, size = queries.shape
    stride = query_stride(queries, tables, kv_cache)
    block_queries = QUERIES * WARPS
    jobs = make_jobs(firsts * stride, ends * stride, block_queries, length * stride // block_queries + len(firsts))

    def attend_tensor_cores(
        queries: Ref, gates: Ref, locations: Ref, jobs: Ref, tables: PageTables, kv_cache: Any, out: Ref, staged: Ref
    ) -> None:
        kv_head, sequence, block_first, end = block_job(jobs)
        warp, _lane = warp_in_block()
        first = block_first + QUERIES * warp

        def write(query: Attended) -> None:
            inverse = 1 / query.denominator
            for quad, four in query.sums:
                store_output(out, gates, size, query.head, quad, [x * inverse for x in four])

        @when(first < end)
        def _() -> None:
            job = kv_head, sequence, first, end
            for query in attend_pages(queries, locations, tables, kv_cache, staged, job, 0, 1, target):
                when(query.is_real)(functools.partial(write, query))

    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32)
    inputs = [queries, gates, locations, jobs, tables, kv_cache]
    return launch(attend_tensor_cores, len(jobs) * kv_cache[0].heads, inputs, [out], target, staged_words(size))[0]


@functools.partial(jax.jit, static_argnames=("warps", "target"))
def attend_split_kv(
    queries: jax.Array,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array,
    ends: jax.Array,
    tables: PageTables,
    kv_cache: list[Pages],
    into: jax.Array | None,
    warps: int,
    target: Target,
) -> jax.Array:
    """Attends for the leading rows, which `locations` [rows, 2] covers. The other rows are those of `into`.

    Up to so many `warps` share a row's context. Neighbouring warps have the same pages for other queries, so a
    sequence's drafts read its KV cache from memory once.
    """
    length, heads, size = queries.shape
    kv_heads = kv_cache[0].heads
    parts = max(1, min(warps // kv_heads, warps * HEADS_OF_A_WARP // heads))
    stride = query_stride(queries, tables, kv_cache)
    jobs = make_jobs(firsts * stride, ends * stride, QUERIES, len(locations) * stride // QUERIES + len(firsts))
    job_count = count_jobs(jobs)
    _, positions = locations.T
    parts_in_use = jnp.minimum(positions.max() // PAGE + 1, parts)
    counts = jnp.stack([job_count, job_count * kv_heads * parts_in_use])
    blocks = ceil_div(target.attention_warps, WARPS)

    def attend_split(
        queries: Ref,
        locations: Ref,
        jobs: Ref,
        counts: Ref,
        tables: PageTables,
        kv_cache: Any,
        partials: Partials,
        staged: Ref,
    ) -> None:
        warp, lane = warp_in_grid()
        job_count, items = load(counts, 0, 8)

        def write(query: Attended, part: jax.Array) -> None:
            index = query.head * parts + part
            when(lane & 3 == 0)(lambda: store(partials.statistics, index, [query.max_score, query.denominator]))
            for quad, four in query.sums:
                store(partials.sums, index * (size // 4) + quad, four)

        def attend_item(item: jax.Array, _carry: None) -> None:
            part, kv_head = div_mod(jax.lax.div(item, job_count), kv_heads)
            sequence, first, end = load_job(jobs, jax.lax.rem(item, job_count))
            job = kv_head, sequence, first, end
            first_position = part * PAGE
            last_row, _head = div_mod(end - 1, stride)
            _sequence, last_position = load(locations, last_row, 8)

            @when(first_position <= last_position)
            def _() -> None:
                for query in attend_pages(queries, locations, tables, kv_cache, staged, job, part, parts, target):
                    when(query.is_real)(functools.partial(write, query, part))

        loop(warp, items, blocks * WARPS, attend_item)

    shapes = Partials.shapes(len(locations), heads, parts, size)
    inputs = [queries, locations, jobs, counts, tables, kv_cache]
    (partials,) = launch(attend_split, blocks, inputs, [shapes], target, staged_words(size))
    out = jax.ShapeDtypeStruct((length, heads * size), jnp.float32) if into is None else into
    return merge(partials, gates, locations, None, out, target)
