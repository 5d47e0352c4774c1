"""The matmul for a few tokens, which is bound by bandwidth and needs no tensor cores.

Some threads share a matrix row, and each takes every so many units of it. A token's sum has one fixed order,
whichever other tokens share the pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.activations import RECORD
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.formats.format import UNIT, Codes
from pallas_kernels.jobs import own_job
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, dot_bytes, fma, total
from pallas_kernels.threads.control import THREADS, loop, split, thread, when
from pallas_kernels.threads.instruction import as_float
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_floats, store
from pallas_kernels.tiling import TILE, Tiled


@functools.partial(jax.jit, static_argnames=("tokens", "length", "target"))
def matmul_few(
    matrix: Tiled,
    x: jax.Array,
    jobs: jax.Array,
    epilogue: Epilogue,
    into: jax.Array | None,
    tokens: int,
    length: int,
    target: Target,
) -> jax.Array:
    """x in the form of bytes, or of floats for a matrix of floats; jobs of up to `tokens` rows -> [length, N].

    The rows that no job names are those of `into`.
    """
    slices, depth = max(4, min(target.few_slices, 1 << matrix.units.bit_length() - 1)), target.few_depth
    height = THREADS // slices * depth

    def matmul_few_rows(matrix: Tiled, table: Ref, x: Ref, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref) -> None:
        (band, expert, first, end), me = own_job(jobs), thread()
        group, slice = split(me >> 3, slices)
        places = [(group * depth + i) * TILE + (me & 7) for i in range(depth)]
        rows = [matrix.first + expert * matrix.stride + jnp.minimum(band * height + p, matrix.rows - 1) for p in places]

        def add_unit(unit: jax.Array, totals: list[Any]) -> list[Any]:
            weights = [matrix.read(table, row, unit) for row in rows]
            add = _add_codes if isinstance(weights[0], Codes) else _add_floats
            steps = [functools.partial(add, weights, x, (first + t) * matrix.units + unit) for t in range(tokens)]
            always = steps[0](totals[0])
            return [always, *(jax.lax.cond(first + t < end, steps[t], list, totals[t]) for t in range(1, tokens))]

        def finish(index: jax.Array, _: None) -> None:
            token, place = split(index, height)
            value, column = total(load_floats(sums, index, slices)), band * height + place
            when(column < matrix.rows)(lambda: epilogue.finish(out, [first + token], column, [value]))

        @when(first < end)
        def _() -> None:
            for token, totals in enumerate(
                loop(slice, matrix.units, slices, add_unit, [[np.float32(0)] * depth] * tokens)
            ):
                for place, value in zip(places, totals, strict=True):
                    store(sums, place * slices + slice, [value], skip=token * height * slices)
            barrier()
            loop(me, (end - first) * height, THREADS, finish, None)

    out = jax.ShapeDtypeStruct((length, matrix.rows), jnp.float32) if into is None else into
    blocks, inputs = len(jobs) * -(-matrix.rows // height), [matrix, matrix.table, x, jobs, epilogue]
    return launch(matmul_few_rows, blocks, inputs, [out], target, shared=tokens * height * slices)[0]


def _add_floats(weights: list[Any], x: Ref, index: jax.Array, totals: list[Any]) -> list[Any]:
    values = load_floats(x, index, UNIT)
    return [dot(unit.floats(), values, start) for unit, start in zip(weights, totals, strict=True)]


def _add_codes(weights: list[Any], x: Ref, index: jax.Array, totals: list[Any]) -> list[Any]:
    *words, scale_0, scale_1, sums_0, sums_1 = load(x, index, 4 * RECORD)
    scales = [as_float(scale_0), as_float(scale_1)]
    sixteens = [half for word in (sums_0, sums_1) for half in (word << 16 >> 16, word >> 16)]

    def add(unit: Codes, result: jax.Array) -> jax.Array:
        size = 16 // len(unit.scales)
        for group, start in enumerate(range(0, 16, size)):
            inputs = total(sixteens[start // 4 : (start + size) // 4])
            products = inputs * -unit.zero
            for i in range(start, start + size):
                products = dot_bytes(unit.words[i], words[i], products)
            value = unit.scales[group] * products.astype(jnp.float32)
            if unit.floors:
                value = fma(-unit.floors[group], inputs.astype(jnp.float32), value)
            result = fma(scales[start // 8], value, result)
        return result

    return list(map(add, weights, totals))
