"""Normalises the input of a matmul, and writes it in the form that the kernel reads."""

import functools
import operator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats.format import UNIT
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, nearest, pair, peak, total
from pallas_kernels.threads.control import THREADS, WARP, WARPS, across, block, loop, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_floats, store

# floats:    [row, column]
# bytes:     [row, unit, RECORD words]: 64 codes, the scales of two groups of 32, and 16-bit sums of four groups of 16
# fragments: [tile of 8 rows, four units, step, row, unit, 8 F16 numbers], and a scale for each row
Form = Literal["floats", "bytes", "fragments"]
RECORD = 20
_SPREAD = 1024  # columns of a block, where there are too few rows to fill the card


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

        def read(start: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            """Threads past the end read the last numbers again, so that all make the same loops and shuffles."""
            quad = jnp.minimum(start + me, quads - 1)
            raw = load_floats(x, source * quads + quad, 4)
            return raw, raw if weight is None else list(map(operator.mul, raw, load_floats(weight, quad, 4)))

        def measure(start: jax.Array, state: Any) -> Any:
            raw, values = read(start)
            return jnp.where(start + me < quads, dot(raw, raw, state[0]), state[0]), peak([state[1], *values])

        @when(source >= 0)
        def _() -> None:
            factor: Any = np.float32(1)
            if weight is not None or form == "fragments":
                squares, largest = _over_block(loop(0, quads, THREADS, measure, (np.float32(0),) * 2), shared, me)
                factor = factor if weight is None else jax.lax.rsqrt(squares / columns + epsilon)
            if form == "fragments":
                scale = half_scale(largest)
                when(me == 0)(functools.partial(store, out[1], row, [scale * factor]))
                factor = 1 / scale

            def write(start: jax.Array, _: None) -> None:
                _WRITERS[form](out, row, start + me, quads, [value * factor for value in read(start)[1]])

            loop(part * THREADS, quads, parts * THREADS, write, None)

    shape, overrun = jax.ShapeDtypeStruct, max(target.tensor_tokens, target.expert_tokens)
    out = {
        "floats": shape((rows, width), jnp.float32),
        "bytes": shape((rows, width // UNIT, 2 * RECORD), jnp.int16),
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


def _write_bytes(out: Ref, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
    scale = peak(values, 8) / 127
    inverse = jnp.where(scale > 1e-30, 1 / scale, 0)
    codes = [nearest(value * inverse) for value in values]
    sixteen = across(operator.add, total(codes), 4)
    unit, within = split(quad, 16)
    start = (row * (quads // 16) + unit) * RECORD

    @when(quad < quads)
    def _() -> None:
        store(out, start + within, [total([(code & 255) << 8 * i for i, code in enumerate(codes)])])
        when(within & 7 == 0)(lambda: store(out, start + (within >> 3), [scale], skip=16))
        when(within & 3 == 0)(lambda: store(out, 2 * start + (within >> 2), [sixteen], size=2, skip=36))


def _write_fragments(out: Ref, row: jax.Array, quad: jax.Array, quads: int, values: list[jax.Array]) -> None:
    unit, within = split(quad, 16)
    piece = fragment_start(row, quads // 16) + (unit >> 2) * 256 + (within >> 1) * 32 + (unit & 3)
    pairs = [pair(values[i], values[i + 1]) for i in (0, 2)]
    when(quad < quads)(lambda: store(out[0], 2 * piece + (within & 1), pairs))


_WRITERS = {"floats": _write_floats, "bytes": _write_bytes, "fragments": _write_fragments}
