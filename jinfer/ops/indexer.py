"""Sparse attention's indexer. It keeps a key for each group of tokens, and chooses the groups that a row reads."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.dispatch import op
from jinfer.ops.kv_cache import PAGE_TOKENS, IndexerCache
from jinfer.ops.matrix import NO_NORM, QKNorms, RMSNorm, rms_norm
from jinfer.ops.rope import Rotation, rotate

_PAGES_AT_ONCE = 64  # in the reference
_CPU_ROWS = 48  # that the CPU kernel scores at a time: its kRoundTokens


def choose_groups(
    q: jax.Array, k: jax.Array, norms: QKNorms, rotation: Rotation, index: IndexerCache, batch: Batch, budget: int
) -> tuple[jax.Array, IndexerCache]:
    """Stores k [T, size], and chooses for each row of q [T, heads * size] the groups that fit a `budget` of tokens.

    A group's score is the sum over the heads of max(0, query . key). A row gets the best of the groups that are
    complete at its position, in ascending order, and anything after them. Among equal scores the earlier group wins.
    """
    most = min(budget, batch.pages.shape[1] * PAGE_TOKENS) // index.group
    return indexer(q, k, norms, rotation, index, batch, most)


def store_index_keys(
    k: jax.Array, norm: RMSNorm, rotation: Rotation, index: IndexerCache, batch: Batch
) -> IndexerCache:
    """Stores k as `choose_groups` does, without choosing."""
    return indexer(None, k, (NO_NORM, norm), rotation, index, batch, most=0)[1]


@op
def indexer(
    q: jax.Array | None, k: jax.Array, norms: QKNorms, rotation: Rotation, index: IndexerCache, batch: Batch, most: int
) -> tuple[Any, IndexerCache]:
    """Computes `choose_groups`, as int32 [T, most]. Without q, the choice is None."""
    query_norm, key_norm = norms
    index = _store(k, key_norm, rotation, index, batch)
    if q is None:
        return None, index
    queries = rotate(rms_norm(q.reshape(len(q), -1, index.size), query_norm), rotation)
    return _best_groups(queries, index, jax.tree.map(jnp.asarray, batch), most), index


def working_bytes(rows: int, context: int, heads: int, head_size: int, budget: int, group: int, is_host: bool) -> int:
    """Returns the size of the queries, the scores and the choices, for a batch of so many rows."""
    scored = min(rows, _CPU_ROWS) if is_host else rows
    words_per_row = 2 * (heads + 1) * head_size + min(budget, context) // group
    return 4 * (rows * words_per_row + scored * (context // group))


def _store(k: jax.Array, norm: RMSNorm, rotation: Rotation, index: IndexerCache, batch: Batch) -> IndexerCache:
    """Stores the keys. A group's key is the mean of its tokens', normalised, and rotated as its first token is."""
    span, positions = batch.locate_rows()
    page = jnp.asarray(batch.pages)[span, positions // PAGE_TOKENS]
    group, within = jnp.divmod(positions % PAGE_TOKENS, index.group)
    last = index.group - 1
    dtype = index.keys.dtype

    def page_if(condition: jax.Array) -> jax.Array:
        return jnp.where(condition & (positions >= 0), page, len(index.keys))  # out of bounds is dropped

    angles = rotation.table.reshape(len(k), -1)
    parts = index.parts.at[page_if(within < last), group, within].set(k.astype(dtype), mode="drop")
    parts = parts.at[page_if(within == 0), group, last, : angles.shape[1]].set(angles.astype(dtype), mode="drop")
    own = parts[page, group].astype(jnp.float32)
    first_rotation = rotation.replace(table=own[:, last, : angles.shape[1]].reshape(rotation.table.shape))
    mean = (own[:, :last].sum(axis=1) + k) / index.group
    keys = rotate(rms_norm(mean, norm)[:, None], first_rotation)[:, 0]
    return IndexerCache(index.keys.at[page_if(within == last), :, group].set(keys.astype(dtype), mode="drop"), parts)


def _best_groups(q: jax.Array, index: IndexerCache, batch: Batch, most: int) -> jax.Array:
    """Keeps a running top-k over the pages in use, so that nothing grows with the size of the KV cache."""
    spans, positions = batch.locate_rows()
    stride = _PAGES_AT_ONCE * PAGE_TOKENS // index.group
    complete = (positions[:, None] + 1) // index.group

    def add_span(span: jax.Array, best: Any) -> Any:
        own = jnp.where(spans[:, None] == span, complete, 0)

        def add_pages(step: jax.Array, best: Any) -> Any:
            best_scores, best_groups = best
            pages = jnp.take(batch.pages[span], step * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE), mode="clip")
            keys = index.keys[pages].astype(jnp.float32)
            groups = step * stride + jnp.arange(stride)
            scores = jnp.einsum("thd,pdg->thpg", q, keys, precision="highest").reshape(len(q), -1, stride)
            scores = jnp.where(groups < own, jnp.where(scores > 0, scores, 0).sum(axis=1), -1)
            best_scores, ranks = jax.lax.top_k(jnp.hstack([best_scores, scores]), most)  # equals keep their order
            groups = jnp.hstack([best_groups, jnp.broadcast_to(groups, scores.shape)])
            return best_scores, jnp.take_along_axis(groups, ranks, axis=1)

        return jax.lax.fori_loop(0, -(-own.max() // stride), add_pages, best)

    no_scores = jnp.full((len(q), most), -1.0, jnp.float32)
    no_groups = jnp.full((len(q), most), 2**31 - 1, jnp.int32)
    _, groups = jax.lax.fori_loop(0, len(batch.spans), add_span, (no_scores, no_groups))
    return jnp.sort(groups, axis=1)
