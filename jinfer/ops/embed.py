"""Row look-up in a matrix."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Array, BatchRows
from jinfer.ops.collectives import Collective, share_of, total
from jinfer.ops.matrix import WeightMatrix
from jinfer.weights.decode import dequantize


def embed(table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array:
    """ids [T] -> [T, columns]. An id outside the table gives a row of NaN."""
    if table.collective != Collective.GATHER:
        return _look_up(table, ids, rows)
    first, count = share_of(table.shape[0])
    is_others = ((ids < first) | (ids >= first + table.shape[0])) & (ids >= 0) & (ids < count)
    return total(jnp.where(is_others[:, None], 0, _look_up(table, ids - first, rows)))


def _look_up(table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array:
    if rows.backend.has_kernels(table.format):
        out = jax.ShapeDtypeStruct((len(ids), table.shape[1]), jnp.float32)
        return rows.backend.kernel("embed")([rows.count, table.data, ids], [out], integers=table.layout())[0]
    if table.tiled:
        from jinfer.backends.pallas.products import look_up

        found = look_up(table, jnp.clip(ids, 0, table.shape[0] - 1), rows.backend)
    else:
        found = table.scaled(dequantize(table.format, table.blocks()[ids]), jnp.asarray(ids))
    return jnp.where(((ids >= 0) & (ids < table.shape[0]))[:, None], found, jnp.nan)
