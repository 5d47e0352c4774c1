"""The matmul for a few tokens, which is bound by bandwidth and needs no tensor cores.

Each slice of a matrix row has a thread. A token's sum has the order that `quantized` defines, whichever other tokens
share the pass.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.epilogue import Epilogue
from pallas_kernels.formats.format import UNIT, Codes
from pallas_kernels.jobs import own_job
from pallas_kernels.quantized import Quantized, slices_of
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, dot_bytes
from pallas_kernels.threads.control import THREADS, loop, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load_floats, store
from pallas_kernels.tiling import TILE, Tiled


@functools.partial(jax.jit, static_argnames=("tokens", "length", "target"))
def matmul_few(
    matrix: Tiled,
    x: Quantized | jax.Array,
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
    slices = slices_of(matrix, target)
    depth = target.few_depth
    height = THREADS // slices * depth

    def matmul_few_rows(matrix: Tiled, table: Ref, x: Ref, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref) -> None:
        (band, expert, first, end), me = own_job(jobs), thread()
        group, slice = split(me >> 3, slices)
        places = [(group * depth + i) * TILE + (me & 7) for i in range(depth)]
        rows = [matrix.data_row(expert, band * height + place) for place in places]

        def add_unit(unit: jax.Array, totals: list[Any]) -> list[Any]:
            weights = [matrix.read(table, row, unit) for row in rows]
            add = _add_codes if isinstance(weights[0], Codes) else _add_floats
            steps = [functools.partial(add, weights, x, first + t, unit) for t in range(tokens)]
            always = steps[0](totals[0])
            others = [jax.lax.cond(first + t < end, steps[t], list, totals[t]) for t in range(1, tokens)]
            return [always, *others]

        @when(first < end)
        def _() -> None:
            results = loop(slice, matrix.units, slices, add_unit, [[np.float32(0)] * depth] * tokens)
            for token, totals in enumerate(results):
                for place, value in zip(places, totals, strict=True):
                    store(sums, place * slices + slice, [value], skip=token * height * slices)
            barrier()
            epilogue.finish_slices(out, sums, slices, (first, end), band * height, height)

    out = jax.ShapeDtypeStruct((length, matrix.rows), jnp.float32) if into is None else into
    blocks, inputs = len(jobs) * -(-matrix.rows // height), [matrix, matrix.table, x, jobs, epilogue]
    return launch(matmul_few_rows, blocks, inputs, [out], target, shared=tokens * height * slices)[0]


def _add_floats(weights: list[Any], x: Ref, token: jax.Array, unit: jax.Array, totals: list[Any]) -> list[Any]:
    values = load_floats(x, token * (x.shape[1] // UNIT) + unit, UNIT)
    return [dot(own.floats(), values, start) for own, start in zip(weights, totals, strict=True)]


def _add_codes(weights: list[Any], x: Quantized, token: jax.Array, unit: jax.Array, totals: list[Any]) -> list[Any]:
    index = unit * x.rows + token
    grouping = weights[0].grouping
    words = x.words(index)
    factors = x.factors_for(grouping, index)
    integer_sums = x.integer_sums(index, grouping.groups) if weights[0].zero else None

    def add(own: Codes, result: jax.Array) -> jax.Array:
        size = 16 // len(own.scales)
        for group, scale in enumerate(own.scales):
            products = integer_sums[group] * -own.zero if integer_sums else np.int32(0)
            for i in range(group * size, (group + 1) * size):
                products = dot_bytes(own.words[i], words[i], products)
            floor = -own.floors[group] if own.floors else None
            result = factors[group].add(result, scale * products.astype(jnp.float32), floor)
        return result

    return list(map(add, weights, totals))
