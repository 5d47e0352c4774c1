"""Combines the slots of each row in the order that `parts` describes, and stores the result times any gate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.pages import PAGE
from pallas_kernels.attention.parts import EMPTY, Partials, Split, Statistics, combine
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import sigmoid
from pallas_kernels.threads.control import block_index, div_mod, loop, prefetching_loop, thread_index, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, load_int, store
from pallas_kernels.threads.opcodes import THREADS

_AHEAD = 8  # parts that a thread reads at once

Softmax = tuple[Statistics, list[Any]]  # with a thread's share of the sums


def seen_pages(firsts: Ref, row: jax.Array, position: jax.Array) -> tuple[Any, jax.Array]:
    """Returns the first page that a row sees, and the page after its last."""
    first = 0 if firsts is None else div_mod(load_int(firsts, row), PAGE)[0]
    return first, div_mod(position, PAGE)[0] + 1


def merge(
    partials: Partials,
    gates: jax.Array | None,
    locations: jax.Array,
    firsts: jax.Array | None,
    split: Split,
    target: Target,
) -> jax.Array:
    """Returns [T, heads * size], which is undefined in the rows that have no position in `locations`.

    `gates`, if there are any, is [T, heads, 2, size], with the gates second.
    """
    rows, heads, slots, size = partials.sums.shape
    holds_sections = split.slot_parts == split.section_parts
    head_quads = size // 4
    # A prefill has rows enough for a thread to take several runs of four numbers, which share their weights.
    head_threads = head_quads // 4 if holds_sections else head_quads
    skips = range(0, head_quads, head_threads)
    empty: Softmax = EMPTY, [np.float32(0)] * (4 * len(skips))

    def merge_parts(gates: Ref, locations: Ref, firsts: Ref, partials: Partials, out: Ref) -> None:
        head, quad = div_mod(block_index() * THREADS + thread_index(), head_threads)
        row, _head = div_mod(head, heads)
        _sequence, position = load(locations, jnp.minimum(row, rows - 1), 8)

        def read(slot: jax.Array) -> Softmax:
            statistics = Statistics(*load_floats(partials.statistics, slot, 2))
            quads = [load_floats(partials.sums, slot * head_quads + quad, 4, skip) for skip in skips]
            return statistics, [x for four in quads for x in four]

        @when((row < rows) & (position >= 0))
        def _() -> None:
            first_page, end_page = seen_pages(firsts, row, position)
            start = head * slots
            end = start + split.slots_in_use(end_page - first_page)

            def add_section(first: jax.Array, total: Softmax) -> Softmax:
                if holds_sections:
                    return _add(total, read(first))
                section_end = jnp.minimum(first + split.section_parts, end)
                ahead = min(_AHEAD, split.section_parts)
                return _add(total, prefetching_loop(first, section_end, 1, ahead, read, _add, empty))

            statistics, sums = loop(start, end, split.section_parts // split.slot_parts, add_section, empty)
            inverse = 1 / statistics.denominator
            for i, skip in enumerate(skips):
                values = [x * inverse for x in sums[4 * i : 4 * i + 4]]
                if gates is not None:
                    logits = load_floats(gates, 2 * head * head_quads + quad, 4, head_quads + skip)
                    values = [value * sigmoid(gate) for value, gate in zip(values, logits, strict=True)]
                store(out, head * head_quads + quad, values, skip=skip)

    out = jax.ShapeDtypeStruct((rows, heads * size), jnp.float32)
    blocks = ceil_div(rows * heads * head_threads, THREADS)
    return launch(merge_parts, blocks, [gates, locations, firsts, partials], [out], target)[0]


def _add(total: Softmax, part: Softmax) -> Softmax:
    total_statistics, total_sums = total
    part_statistics, part_sums = part
    statistics, add = combine(total_statistics, part_statistics)
    return statistics, list(map(add, total_sums, part_sums))
