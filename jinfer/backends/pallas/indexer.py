"""The indexer on the Pallas kernels. They are the same for every row, so a choice does not depend on the batch."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import IndexerCache
from jinfer.ops.matrix import RMSNorm
from jinfer.ops.rope import Rotation
from pallas_kernels.attention import PageTables, score_groups, store_index, top_k


def index_and_choose(
    q: jax.Array | None,
    k: jax.Array,
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    index: IndexerCache,
    batch: Batch,
    most: int,
) -> tuple[IndexerCache, list[jax.Array]]:
    """Without queries there is no choice."""
    places, tables, target = batch.places(), PageTables(batch.pages), batch.rows.backend.target
    weights, epsilons = [norm.weight for norm in norms], tuple(norm.epsilon for norm in norms)
    arrays = [index.keys, index.parts]
    queries, arrays = store_index(
        [q, k], weights, rotation.table, places, tables, arrays, epsilons, rotation.interleaved, target
    )
    if q is None:
        return IndexerCache(*arrays), []
    complete = (places[:, 1] + 1) // index.group
    counts = jnp.where(complete > most, complete, 0)  # where all groups fit, none needs a score
    scores = score_groups(queries, places[:, 0], counts, tables, arrays[0], target)
    return IndexerCache(*arrays), [top_k(scores, counts, most, target)]
