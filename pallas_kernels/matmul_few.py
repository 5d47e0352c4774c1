"""The matmul for a few tokens, which is bound by bandwidth and needs no tensor cores.

Some threads share a matrix row, and each takes every so many units of it. A token's sum has one fixed order,
whichever other tokens share the pass.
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
from pallas_kernels.tiling import TILE, Fetched, Tiled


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
    slices, depth = slices_of(matrix, target), target.few_depth
    height = THREADS // slices * depth

    def matmul_few_rows(matrix: Tiled, table: Ref, x: Ref, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref) -> None:
        (band, expert, first, end), me = own_job(jobs), thread()
        group, slice = split(me >> 3, slices)
        places = [(group * depth + i) * TILE + (me & 7) for i in range(depth)]
        rows = [matrix.data_row(expert, band * height + place) for place in places]

        def fetch(unit: jax.Array) -> list[Fetched]:
            return [matrix.fetch(row, unit) for row in rows]

        def add_unit(unit: jax.Array, state: Any) -> Any:
            totals, fetched = state
            if target.few_prefetch:
                following = jax.lax.cond(unit + slices < matrix.units, lambda: fetch(unit + slices), lambda: fetched)
            else:
                fetched, following = fetch(unit), None
            weights = [matrix.unpack(table, registers) for registers in fetched]
            add = _add_codes if isinstance(weights[0], Codes) else _add_floats
            steps = [functools.partial(add, weights, x, first + t, unit) for t in range(tokens)]
            always = steps[0](totals[0])
            others = [jax.lax.cond(first + t < end, steps[t], list, totals[t]) for t in range(1, tokens)]
            return [always, *others], following

        @when(first < end)
        def _() -> None:
            fetched = fetch(jnp.minimum(slice, matrix.units - 1)) if target.few_prefetch else None
            results, _ = loop(slice, matrix.units, slices, add_unit, ([[np.float32(0)] * depth] * tokens, fetched))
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
    index, like = unit * x.rows + token, weights[0]
    words, factors = x.words(index), x.factors_for(like.grouping, index)
    integer_sums = x.integer_sums(index, len(like.scales)) if like.zero else None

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
