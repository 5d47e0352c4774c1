"""The embedding look-up."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Array, BatchRows
from jinfer.ops.collectives import Collective, all_reduce, locate_shard
from jinfer.ops.dispatch import op
from jinfer.ops.matrix import WeightMatrix
from jinfer.weights.decode import dequantize


def embed(table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array:
    """Looks up ids [T] in a table that may be sharded, giving [T, columns]. An id outside it gives a row of NaN."""
    if table.collective != Collective.GATHER:
        return embed_rows(table, ids, rows)
    first, count = locate_shard(table.shape[0])
    is_elsewhere = ((ids < first) | (ids >= first + table.shape[0])) & (ids >= 0) & (ids < count)
    return all_reduce(jnp.where(is_elsewhere[:, None], 0, embed_rows(table, ids - first, rows)))


@op
def embed_rows(table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array:
    """Computes `embed` on this device's shard."""
    found = table.scaled(dequantize(table.format, table.blocks()[ids]), jnp.asarray(ids))
    return nan_outside(table, ids, found)


def nan_outside(table: WeightMatrix, ids: Array, found: jax.Array) -> jax.Array:
    return jnp.where(((ids >= 0) & (ids < table.shape[0]))[:, None], found, jnp.nan)
