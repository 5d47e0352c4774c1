"""Normalises the input of a matmul, and writes it in the layout that the kernel reads."""

import functools
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats.format import UNIT
from pallas_kernels.quantized import Quantized
from pallas_kernels.target import Target, ceil_div, round_up
from pallas_kernels.threads.arithmetic import abs_max, dot, ordered_sum, pack_halves
from pallas_kernels.threads.control import block_index, div_mod, loop, prefetching_loop, thread_index, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load_floats, load_int, store
from pallas_kernels.threads.opcodes import THREADS, WARP, WARPS

# floats:    [row, column]
# bytes:     `Quantized`
# fragments: [tile of 8 rows, four units, step, row, unit, 8 F16 numbers], and a scale for each row
InputLayout = Literal["floats", "bytes", "fragments"]
_AHEAD = 10  # the reads of a thread that are under way at once, while it measures a row
_FEW_ROWS = 64  # are too few to fill the GPU, so several thread blocks share each
_BLOCK_COLUMNS = 1024  # of such a block


@functools.partial(jax.jit, static_argnames=("epsilon", "layout", "target"))
def prepare_input(
    x: jax.Array, weight: jax.Array | None, epsilon: float, sources: jax.Array, layout: InputLayout, target: Target
) -> Any:
    """Gathers rows of x [T, K], applies RMS norm if there is a `weight`, and writes them in a `layout`.

    Row i of the result comes from row `sources[i]`, and is undefined where that is negative.
    """
    rows = len(sources)
    columns = x.shape[1]
    width = round_up(columns, 4 * UNIT if layout == "fragments" else UNIT)
    x = jnp.pad(x, [(0, 0), (0, width - columns)])
    if weight is not None:
        weight = jnp.pad(weight, [(0, width - columns)])
    quads = width // 4
    parts = 1
    if rows <= _FEW_ROWS and layout != "fragments":
        parts = ceil_div(width, _BLOCK_COLUMNS)

    def prepare_rows(x: Ref, weight: Ref, sources: Ref, out: Ref, shared: Ref) -> None:
        row, part = div_mod(block_index(), parts)
        thread = thread_index()
        source = load_int(sources, row)

        def read(quad: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            """Returns four numbers as they are, and times the norm's weight."""
            raw = load_floats(x, source * quads + quad, 4)
            if weight is None:
                return raw, raw
            return raw, list(map(operator.mul, raw, load_floats(weight, quad, 4)))

        def measure(state: Any, loaded: Any) -> Any:
            squares, largest = state
            raw, weighted = loaded
            return dot(raw, raw, squares), abs_max([largest, *weighted])

        @when(source >= 0)
        def _() -> None:
            factor: Any = np.float32(1)
            if weight is not None or layout == "fragments":
                ahead = min(_AHEAD, ceil_div(quads, THREADS))
                zeros = (np.float32(0), np.float32(0))
                squares, largest = prefetching_loop(thread, np.int32(quads), THREADS, ahead, read, measure, zeros)
                squares, largest = _reduce_over_block(squares, largest, shared, thread)
            if weight is not None:
                factor = jax.lax.rsqrt(squares / columns + epsilon)
            if layout == "fragments":
                _, scales = out
                scale = _f16_scale(largest)
                when(thread == 0)(functools.partial(store, scales, row, [scale * factor]))
                factor = 1 / scale

            def write(start: jax.Array, _carry: None) -> None:
                # Threads past the end read the last numbers again, so that all make the same shuffles.
                _, weighted = read(jnp.minimum(start + thread, quads - 1))
                WRITERS[layout](out, row, start + thread, quads, [value * factor for value in weighted])

            loop(part * THREADS, quads, parts * THREADS, write)

    out = input_shapes(layout, rows, width, target)
    return launch(prepare_rows, rows * parts, [x, weight, sources], [out], target, shared=2 * WARPS)[0]


def fragment_start(row: jax.Array, units: int) -> jax.Array:
    """Returns the piece of 16 bytes where a row starts. A unit is 1 further, a step 32, and four units 256."""
    tile, row_in_tile = div_mod(row, 8)
    return tile * (ceil_div(units, 4) * 256) + row_in_tile * 4


def input_shapes(layout: InputLayout, rows: int, width: int, target: Target) -> Any:
    """Returns the shapes of a matmul's input in a layout."""
    if layout == "floats":
        return jax.ShapeDtypeStruct((rows, width), jnp.float32)
    if layout == "bytes":
        return Quantized.shapes(rows, width // UNIT)
    overrun = max(target.prefill_tokens, target.expert_tokens)  # the rows that the last job may read past the end
    fragments = jax.ShapeDtypeStruct((ceil_div(rows + overrun, 8), 8 * width), jnp.float16)
    return fragments, jax.ShapeDtypeStruct((rows,), jnp.float32)


def _f16_scale(largest: jax.Array) -> jax.Array:
    """Returns what divides a row down to a peak of 256, at which F16 neither overflows nor loses small numbers."""
    return jnp.where(largest < 1e-30, np.float32(1e-30), largest) / 256


def _reduce_over_block(
    squares: jax.Array, largest: jax.Array, shared: Ref, thread: jax.Array
) -> tuple[jax.Array, jax.Array]:
    warp, lane = div_mod(thread, WARP)
    of_warp = [warp_reduce(operator.add, squares), abs_max([largest], WARP)]
    when(lane == 0)(lambda: store(shared, warp, of_warp))
    barrier()
    of_warps = load_floats(shared, 0, 2 * WARPS)
    return ordered_sum(of_warps[::2]), abs_max(of_warps[1::2])


def _write_floats(out: Ref, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
    when(quad < quads)(lambda: store(out, row * quads + quad, values))


def _write_fragments(out: Ref, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
    fragments, _ = out
    unit, quad_in_unit = div_mod(quad, 16)
    piece = fragment_start(row, quads // 16) + (unit >> 2) * 256 + (quad_in_unit >> 1) * 32 + (unit & 3)
    pairs = [pack_halves(values[i], values[i + 1]) for i in (0, 2)]
    when(quad < quads)(lambda: store(fragments, 2 * piece + (quad_in_unit & 1), pairs))


# Each stores four numbers of a row, or nothing if `quad` is past its end. A whole warp calls it.
WRITERS = {"floats": _write_floats, "bytes": Quantized.write, "fragments": _write_fragments}
