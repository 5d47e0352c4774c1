"""The matmul for a few tokens, which is bound by bandwidth and needs no tensor cores.

Each slice of a matrix row has a thread. A token's sum has the order that `quantized` defines, whichever other tokens
share the pass.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.formats.format import UNIT, Codes
from pallas_kernels.projections import BandKernel
from pallas_kernels.quantized import Quantized, slices_of
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, dot_bytes
from pallas_kernels.threads.control import div_mod, loop, thread_index
from pallas_kernels.threads.memory import Ref, load_floats, store
from pallas_kernels.threads.opcodes import THREADS
from pallas_kernels.tiling import TILE, Tiled


def gemv(matrices: Sequence[Tiled], tokens: int, target: Target) -> BandKernel:
    """Returns the kernel for jobs of up to `tokens` rows. Its input is `Quantized` if the matrices are, or floats."""
    slices = slices_of(matrices[0], target)
    depth = target.few_depth
    height = THREADS // slices * depth  # the matrix rows of a block

    def sum_slices(
        matrix: Tiled, table: Ref, x: Any, job: Sequence[jax.Array], first_row: jax.Array, sums: Ref
    ) -> None:
        expert, first, end = job
        thread = thread_index()
        tile, slice = div_mod(thread >> 3, slices)
        band_rows = [(tile * depth + i) * TILE + (thread & 7) for i in range(depth)]
        rows = [matrix.data_row(expert, first_row + row) for row in band_rows]

        def add_unit(unit: jax.Array, totals: list[Any]) -> list[Any]:
            weights = [matrix.read(table, row, unit) for row in rows]
            add = _add_codes if isinstance(weights[0], Codes) else _add_floats
            steps = [functools.partial(add, weights, x, first + token, unit) for token in range(tokens)]
            results = [steps[0](totals[0])]  # every job has a first token
            for token in range(1, tokens):
                results.append(jax.lax.cond(first + token < end, steps[token], list, totals[token]))
            return results

        results = loop(slice, matrix.units, slices, add_unit, [[np.float32(0)] * depth] * tokens)
        for token, totals in enumerate(results):
            for row, value in zip(band_rows, totals, strict=True):
                store(sums, row * slices + slice, [value], skip=token * height * slices)

    return BandKernel("matmul_few_rows", sum_slices, tokens, height, slices, shared=tokens * height * slices)


def _add_floats(weights: list[Any], x: Ref, token: jax.Array, unit: jax.Array, totals: list[Any]) -> list[Any]:
    values = load_floats(x, token * (x.shape[1] // UNIT) + unit, UNIT)
    return [dot(row.floats(), values, start) for row, start in zip(weights, totals, strict=True)]


def _add_codes(weights: list[Any], x: Quantized, token: jax.Array, unit: jax.Array, totals: list[Any]) -> list[Any]:
    index = unit * x.rows + token
    grouping = weights[0].grouping
    words = x.words(index)
    factors = x.factors_for(grouping, index)
    integer_sums = x.integer_sums(index, grouping.groups) if weights[0].zero_point else None

    def add(row: Codes, result: jax.Array) -> jax.Array:
        group_words = 16 // grouping.groups
        for group, scale in enumerate(row.scales):
            products = integer_sums[group] * -row.zero_point if integer_sums else np.int32(0)
            for i in range(group * group_words, (group + 1) * group_words):
                products = dot_bytes(row.words[i], words[i], products)
            negated_min = -row.mins[group] if row.mins else None
            result = factors[group].add(result, scale * products.astype(jnp.float32), negated_min)
        return result

    return list(map(add, weights, totals))
