"""The indexer on the Pallas kernels. They are the same for every row, so a choice does not depend on the batch."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import IndexerCache
from jinfer.ops.matrix import QKNorms
from jinfer.ops.rope import Rotation
from pallas_kernels.attention import PageTables, score_groups, store_index, top_k


def index_and_choose(
    q: jax.Array | None, k: jax.Array, norms: QKNorms, rotation: Rotation, index: IndexerCache, batch: Batch, most: int
) -> tuple[Any, IndexerCache]:
    """Computes the op `indexer`."""
    target = batch.backend.target
    tables = PageTables(batch.pages)
    weights = [norm.weight for norm in norms]
    epsilons = tuple(norm.epsilon for norm in norms)
    arrays = [index.keys, index.parts]
    queries, arrays = store_index(
        [q, k], weights, rotation.table, batch.locations(), tables, arrays, epsilons, rotation.interleaved, target
    )
    index = IndexerCache(*arrays)
    if q is None:
        return None, index
    spans, positions = batch.locate_rows()
    complete = (positions + 1) // index.group
    counts = jnp.where(complete > most, complete, 0)  # where all groups fit, none needs a score
    scores = score_groups(queries, spans, counts, tables, index.keys, target)
    return top_k(scores, counts, most, target), index
