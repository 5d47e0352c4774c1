"""Row look-up in a matrix."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Array, Rows
from jinfer.ops.matrix import Matrix
from jinfer.weights.decode import dequantize


def embed(table: Matrix, ids: Array, rows: Rows) -> jax.Array:
    """ids [T] -> [T, columns]. An id outside the table gives a row of NaN."""
    if rows.backend.has_kernels(table.format):
        out = jax.ShapeDtypeStruct((len(ids), table.shape[1]), jnp.float32)
        return rows.backend.kernel("embed")([rows.count, table.data, ids], [out], integers=table.layout())[0]
    inside = (ids >= 0) & (ids < table.shape[0])
    return jnp.where(inside[:, None], dequantize(table.format, table.blocks()[ids]), jnp.nan)
