"""Rows of a matrix as floats, for the embedding."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.formats.format import UNIT
from pallas_kernels.target import Target
from pallas_kernels.threads.control import THREADS, block, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, store
from pallas_kernels.tiling import TILE, Tiled


@functools.partial(jax.jit, static_argnames="target")
def unpack(matrix: Tiled, rows: jax.Array, target: Target) -> jax.Array:
    """rows [R], all inside the matrix -> float32 [R, K]"""
    bands = -(-matrix.units * TILE // THREADS)

    def unpack_rows(matrix: Tiled, table: Ref, rows: Ref, out: Ref) -> None:
        tile, band = split(block(), bands)
        unit, within = split(band * THREADS + thread(), TILE)
        index = tile * TILE + within

        @when((unit < matrix.units) & (index < rows.shape[0]))
        def _() -> None:
            words = matrix.read(table, load(rows, index)[0], unit).floats()
            start = (index * matrix.units + unit) * (len(words) // 4)
            for piece in range(len(words) // 4):
                store(out, start, words[4 * piece : 4 * piece + 4], skip=piece)

    out = jax.ShapeDtypeStruct((len(rows), matrix.units * UNIT), jnp.float32)
    (result,) = launch(unpack_rows, -(-len(rows) // TILE) * bands, [matrix, matrix.table, rows], [out], target)
    return result[:, : matrix.columns]
