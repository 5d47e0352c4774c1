"""Normalises the input of a matmul, and writes it in the form that the kernel reads."""

import functools
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats.format import UNIT
from pallas_kernels.quantized import Quantized
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, pair, peak, total
from pallas_kernels.threads.control import THREADS, WARP, WARPS, across, block, fold_ahead, loop, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_floats, store

# floats:    [row, column]
# bytes:     `Quantized`
# fragments: [tile of 8 rows, four units, step, row, unit, 8 F16 numbers], and a scale for each row
Form = Literal["floats", "bytes", "fragments"]
_AHEAD = 10  # reads of a thread that are under way at once, while it measures a row
_SPREAD = 1024  # columns of a block, where there are too few rows to fill the GPU


@functools.partial(jax.jit, static_argnames=("epsilon", "form", "target"))
def prepare(
    x: jax.Array, weight: jax.Array | None, epsilon: float, sources: jax.Array, form: Form, target: Target
) -> Any:
    """Row i of the result comes from row `sources[i]` of x [T, K], and is undefined where that is negative."""
    rows, columns, step = len(sources), x.shape[1], 4 * UNIT if form == "fragments" else UNIT
    width = -(-columns // step) * step
    x, weight = jax.tree.map(lambda a: jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, width - columns)]), (x, weight))
    quads, parts = width // 4, -(-width // _SPREAD) if rows <= 64 and form != "fragments" else 1

    def prepare_rows(x: Ref, weight: Ref, sources: Ref, out: Ref, shared: Ref) -> None:
        (row, part), me = split(block(), parts), thread()
        (source,) = load(sources, row)

        def read(quad: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            raw = load_floats(x, source * quads + quad, 4)
            return raw, raw if weight is None else list(map(operator.mul, raw, load_floats(weight, quad, 4)))

        def measure(state: Any, found: Any) -> Any:
            squares, largest = state
            raw, values = found
            return dot(raw, raw, squares), peak([largest, *values])

        @when(source >= 0)
        def _() -> None:
            factor: Any = np.float32(1)
            if weight is not None or form == "fragments":
                ahead = min(_AHEAD, -(-quads // THREADS))
                own = fold_ahead(me, np.int32(quads), THREADS, ahead, read, measure, (np.float32(0),) * 2)
                squares, largest = _over_block(own, shared, me)
                factor = factor if weight is None else jax.lax.rsqrt(squares / columns + epsilon)
            if form == "fragments":
                scale = half_scale(largest)
                when(me == 0)(functools.partial(store, out[1], row, [scale * factor]))
                factor = 1 / scale

            def write(start: jax.Array, _: None) -> None:
                """Threads past the end read the last numbers again, so that all make the same shuffles."""
                values = read(jnp.minimum(start + me, quads - 1))[1]
                _WRITERS[form](out, row, start + me, quads, [value * factor for value in values])

            loop(part * THREADS, quads, parts * THREADS, write, None)

    shape, overrun = jax.ShapeDtypeStruct, max(target.prefill_tokens, target.expert_tokens)
    out = {
        "floats": shape((rows, width), jnp.float32),
        "bytes": Quantized.shapes(rows, width // UNIT),
        "fragments": (shape((-(-(rows + overrun) // 8), 8 * width), jnp.float16), shape((rows,), jnp.float32)),
    }[form]
    return launch(prepare_rows, rows * parts, [x, weight, sources], [out], target, shared=2 * WARPS)[0]


def half_scale(largest: jax.Array) -> jax.Array:
    """Divides a row down to a peak of 256, at which F16 neither overflows nor loses small numbers."""
    return jnp.where(largest < 1e-30, np.float32(1e-30), largest) / 256


def fragment_start(row: jax.Array, units: int) -> jax.Array:
    """The piece of 16 bytes where a row starts. A unit is 1 further, a step 32, and four units 256."""
    tile, within = split(row, 8)
    return tile * (-(-units // 4) * 256) + within * 4


def _over_block(own: Any, shared: Ref, me: jax.Array) -> tuple[jax.Array, jax.Array]:
    index, lane = split(me, WARP)
    both = [across(operator.add, own[0]), peak(own[1:], WARP)]
    when(lane == 0)(lambda: store(shared, index, both))
    barrier()
    found = load_floats(shared, 0, 2 * WARPS)
    return total(found[::2]), peak(found[1::2])


def _write_floats(out: Ref, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
    when(quad < quads)(lambda: store(out, row * quads + quad, values))


def _write_fragments(out: Ref, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
    unit, within = split(quad, 16)
    piece = fragment_start(row, quads // 16) + (unit >> 2) * 256 + (within >> 1) * 32 + (unit & 3)
    pairs = [pair(values[i], values[i + 1]) for i in (0, 2)]
    when(quad < quads)(lambda: store(out[0], 2 * piece + (within & 1), pairs))


_WRITERS = {"floats": _write_floats, "bytes": Quantized.write, "fragments": _write_fragments}
