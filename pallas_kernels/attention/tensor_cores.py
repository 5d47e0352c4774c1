"""Attention on the tensor cores, for decoding, drafts and prefill alike.

A block fills one slot for up to 64 queries of one sequence and KV head, so a sequence's drafts read its KV cache once.
In sparse attention each token has tiles of its own, so a block has the queries of only one.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.merging import merge, seen_pages
from pallas_kernels.attention.pages import BLOCK, PAGE, Pages
from pallas_kernels.attention.parts import EMPTY, Partials, Split, Statistics, add_to_slot, combine
from pallas_kernels.attention.softmax import QUERIES, Softmax, WarpQueries, shared_words
from pallas_kernels.attention.staging import Loaded
from pallas_kernels.attention.tiles import GatheredTile, PageTables, PageTile
from pallas_kernels.jobs import count_jobs, load_job, make_jobs
from pallas_kernels.target import Target, ceil_div, round_up
from pallas_kernels.threads.control import block_index, div_mod, loop, thread_index, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, store
from pallas_kernels.threads.opcodes import WARP, WARPS

_BLOCK_QUERIES = QUERIES * WARPS


@functools.partial(jax.jit, static_argnames=("split", "target"))
def attend_mma(
    queries: jax.Array,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array,
    ends: jax.Array,
    tables: PageTables,
    kv_cache: list[Pages],
    split: Split,
    target: Target,
) -> jax.Array:
    """Attends for each sequence's rows from `firsts` up to `ends`, and returns [T, heads * size].

    A row sees its sequence up to its position in `locations` [T, 2].
    """
    rows, heads, size = queries.shape
    kv_heads = kv_cache[0].heads
    stride = _query_stride(queries, tables, kv_cache)
    jobs = make_jobs(firsts * stride, ends * stride, _BLOCK_QUERIES, rows * stride // _BLOCK_QUERIES + len(firsts))
    job_count = count_jobs(jobs)
    _, positions = locations.T
    counts = jnp.stack([job_count, job_count * kv_heads * split.slots_in_use(positions.max() // PAGE + 1)])
    # A block for every part of every job would mostly be idle in decoding, so a block may take several items.
    sections = ceil_div(split.slots * split.slot_parts, split.section_parts)
    blocks = kv_heads * max(split.slots, len(jobs) * sections)
    # A job with few queries, such as those of one token, is shared out so that all warps multiply.
    sharers = min(WARPS, size // BLOCK)
    few = _BLOCK_QUERIES // sharers
    most_queries = heads // kv_heads if tables.chosen is not None else rows * stride
    always_few = most_queries <= few

    def attend_tensor_cores(
        queries: Ref,
        locations: Ref,
        jobs: Ref,
        counts: Ref,
        tables: PageTables,
        kv_cache: Any,
        partials: Partials,
        shared: Ref,
    ) -> None:
        """Neighbouring blocks have the same pages for other queries, and may share them in L2."""
        job_count, items = load(counts, 0, 8)

        def attend_item(index: jax.Array, _: None) -> None:
            slot, kv_head = div_mod(jax.lax.div(index, job_count), kv_heads)
            sequence, first, end = load_job(jobs, jax.lax.rem(index, job_count))
            item = _Item(sequence, first, end, kv_head, slot)

            def fill_slot(sharers: int) -> None:
                warp = WarpQueries(shared, kv_cache, sharers, target)
                _fill_slot(queries, locations, tables, kv_cache, partials, warp, item, split)

            if always_few:
                fill_slot(sharers)
            else:
                jax.lax.cond(end - first <= few, lambda: fill_slot(sharers), lambda: fill_slot(1))

        loop(block_index(), items, blocks, attend_item)

    shapes = Partials.shapes(rows, heads, split.slots, size)
    inputs = [queries, locations, jobs, counts, tables, kv_cache]
    words = shared_words(size, sharers if always_few else 1)
    (partials,) = launch(attend_tensor_cores, blocks, inputs, [shapes], target, words)
    return merge(partials, gates, locations, None, split, target)


def _query_stride(queries: Any, tables: PageTables, kv_cache: list[Pages]) -> int:
    """Returns the distance from one token's queries of a KV head to the next one's."""
    group: int = queries.shape[1] // kv_cache[0].heads
    return group if tables.chosen is None else round_up(group, _BLOCK_QUERIES)


class _Item(NamedTuple):
    """What a block does at a time: one slot for some queries of one sequence and KV head."""

    sequence: jax.Array
    first: jax.Array
    end: jax.Array
    kv_head: jax.Array
    slot: jax.Array


def _fill_slot(
    queries: Ref,
    locations: Ref,
    tables: PageTables,
    kv_cache: list[Pages],
    partials: Partials,
    warp: WarpQueries,
    item: _Item,
    split: Split,
) -> None:
    """Attends to the parts of one slot, as a block."""
    keys, _values = kv_cache
    _rows, heads, size = queries.shape
    group = heads // keys.heads
    stride = _query_stride(queries, tables, kv_cache)
    g, t = div_mod(thread_index() & (WARP - 1), 4)

    def is_real(query: jax.Array) -> jax.Array:
        return query < item.end if stride == group else div_mod(query, stride)[1] < group

    first = item.first + warp.first
    has_queries = is_real(first)  # a warp without any only helps to load
    lane_queries = [first + g, first + g + 8]
    rows_and_heads = [div_mod(jnp.minimum(query, item.end - 1), stride) for query in lane_queries]
    positions = [load(locations, row, 8)[1] for row, _ in rows_and_heads]
    lane_heads = [row * heads + item.kv_head * group + jnp.minimum(head, group - 1) for row, head in rows_and_heads]
    head_slots = [head * split.slots + item.slot for head in lane_heads]
    last_row, _head = div_mod(item.end - 1, stride)
    _sequence, last_position = load(locations, last_row, 8)
    _first_page, end_page = seen_pages(None, last_row, last_position)
    first_part = item.slot * split.slot_parts
    end_part = jnp.minimum(first_part + split.slot_parts, split.parts_in_use(end_page))

    def tile_at(page: jax.Array) -> PageTile | GatheredTile:
        return tables.tile(keys, (last_row, item.sequence, last_position, item.kv_head), page, g, 4)

    def load_keys(page: jax.Array) -> Loaded:
        return warp.tile.load_keys(tile_at(page))

    def add_page(state: tuple[jax.Array, Loaded, Softmax]) -> tuple[jax.Array, Loaded, Softmax]:
        """The values are loaded while the keys are multiplied, and the next keys while the values are."""
        page, loaded_keys, softmax = state
        warp.tile.put_keys(loaded_keys)
        loaded_values = warp.tile.load_values(tile_at(page))
        scores = warp.score_keys(has_queries)
        warp.tile.put_values(loaded_values)
        next_page = split.next_page(page)
        no_keys = jax.tree.map(lambda _: np.int32(0), loaded_keys)
        next_keys = jax.lax.cond(next_page < end_page, lambda: load_keys(next_page), lambda: no_keys)
        lasts = [position - page * PAGE for position in positions]
        added = jax.lax.cond(has_queries, lambda: warp.add_values(softmax, scores, lasts), lambda: softmax)
        return next_page, next_keys, added

    def add_part(part: jax.Array, totals: list[Statistics]) -> list[Statistics]:
        page = part * split.stripe
        start = page, load_keys(page), warp.empty_softmax()
        _page, _keys, softmax = jax.lax.while_loop(lambda state: state[0] < end_page, add_page, start)
        totals = list(totals)
        for i, (max_score, denominator) in enumerate(softmax.statistics):
            totals[i], add = combine(totals[i], Statistics(max_score, warp_reduce(operator.add, denominator, 4)))
            quad = head_slots[i] * (size // 4) + warp.first_quad
            add_sums = functools.partial(add_to_slot, partials.sums, quad, softmax.quads(i), add, part, split)
            when(is_real(lane_queries[i]))(add_sums)
        return totals

    @when(first_part < end_part)
    def _() -> None:
        barrier()  # other warps may still be reading the last item's scores
        when(has_queries)(lambda: warp.stage(queries, lane_heads))
        totals = loop(first_part, end_part, 1, add_part, [EMPTY] * 2)
        for query, head_slot, total in zip(lane_queries, head_slots, totals, strict=True):
            is_writer = is_real(query) & (t == 0) & (warp.share == 0)
            when(is_writer)(functools.partial(store, partials.statistics, head_slot, total))
