"""Dequantizes rows of a matrix, for the embedding."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.formats.format import UNIT
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.control import block_index, div_mod, thread_index, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load_int, store
from pallas_kernels.threads.opcodes import THREADS
from pallas_kernels.tiling import TILE, Tiled


@functools.partial(jax.jit, static_argnames="target")
def dequantize_rows(matrix: Tiled, rows: jax.Array, target: Target) -> jax.Array:
    """Returns the `rows` [R] as float32 [R, K]. They must all be inside the matrix."""
    bands = ceil_div(matrix.units * TILE, THREADS)

    def unpack_rows(matrix: Tiled, table: Ref, rows: Ref, out: Ref) -> None:
        tile, band = div_mod(block_index(), bands)
        unit, row_in_tile = div_mod(band * THREADS + thread_index(), TILE)
        index = tile * TILE + row_in_tile

        @when((unit < matrix.units) & (index < rows.shape[0]))
        def _() -> None:
            values = matrix.read(table, load_int(rows, index), unit).floats()
            start = (index * matrix.units + unit) * (len(values) // 4)
            for piece in range(len(values) // 4):
                store(out, start, values[4 * piece : 4 * piece + 4], skip=piece)

    out = jax.ShapeDtypeStruct((len(rows), matrix.units * UNIT), jnp.float32)
    blocks = ceil_div(len(rows), TILE) * bands
    (result,) = launch(unpack_rows, blocks, [matrix, matrix.table, rows], [out], target)
    return result[:, : matrix.columns]
