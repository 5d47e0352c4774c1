"""Sparse attention's indexer. It keeps a key for each group of tokens, and chooses the groups that a row reads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.catalogue import indexer
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import PAGE_TOKENS, IndexerCache
from jinfer.ops.matrix import NO_NORM, RMSNorm, normalise
from jinfer.ops.rope import Rotation, rotate

_PAGES_AT_ONCE = 64  # in the reference
_NATIVE_ROWS = 48  # kRoundTokens in the native kernel


def choose_groups(
    q: jax.Array,
    k: jax.Array,
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    index: IndexerCache,
    batch: Batch,
    budget: int,
) -> tuple[jax.Array, IndexerCache]:
    """q [T, heads * size], k [T, size] -> int32 [T, the groups in a `budget` of tokens], and the index with k in it.

    A group's score is the sum over the heads of max(0, query . key). A row gets the best of the groups that are
    complete at its position, in ascending order, and anything after them. Among equal scores the earlier group wins.
    """
    most = min(budget, batch.pages.shape[1] * PAGE_TOKENS) // index.group
    if kernels := _kernels(index, batch.rows.backend):
        index, (chosen,) = kernels(q, k, norms, rotation, index, batch, most)
        return chosen, index
    index = store_index_keys(k, norms[1], rotation, index, batch)
    queries = rotate(normalise(q.reshape(len(q), -1, index.size), norms[0]), rotation)
    return _best(queries, index, jax.tree.map(jnp.asarray, batch), most), index


def store_index_keys(
    k: jax.Array, norm: RMSNorm, rotation: Rotation, index: IndexerCache, batch: Batch
) -> IndexerCache:
    """The index that `choose` leaves. A group's key is its mean, normalised, and turned as its first token is."""
    if kernels := _kernels(index, batch.rows.backend):
        return kernels(None, k, (NO_NORM, norm), rotation, index, batch, 0)[0]
    (span, positions), last = batch.places().T, index.group - 1
    page = jnp.asarray(batch.pages)[span, positions // PAGE_TOKENS]
    place, within = jnp.divmod(positions % PAGE_TOKENS, index.group)

    def page_if(condition: jax.Array) -> jax.Array:
        return jnp.where(condition & (positions >= 0), page, len(index.keys))

    angles, dtype = rotation.table.reshape(len(k), -1), index.keys.dtype
    parts = index.parts.at[page_if(within < last), place, within].set(k.astype(dtype), mode="drop")
    parts = parts.at[page_if(within == 0), place, last, : angles.shape[1]].set(angles.astype(dtype), mode="drop")
    own = parts[page, place].astype(jnp.float32)
    first = rotation.replace(table=own[:, last, : angles.shape[1]].reshape(rotation.table.shape))
    keys = rotate(normalise((own[:, :last].sum(axis=1) + k) / index.group, norm)[:, None], first)[:, 0]
    return IndexerCache(index.keys.at[page_if(within == last), :, place].set(keys.astype(dtype), mode="drop"), parts)


def working_bytes(rows: int, context: int, heads: int, head_size: int, budget: int, group: int, is_host: bool) -> int:
    """Of the queries, the scores and the choices, for a batch of so many rows."""
    scored = min(rows, _NATIVE_ROWS) if is_host else rows
    return 4 * (rows * (2 * (heads + 1) * head_size + min(budget, context) // group) + scored * (context // group))


def _kernels(index: IndexerCache, backend: Backend) -> Callable[..., tuple[IndexerCache, list[jax.Array]]] | None:
    if backend.runs(indexer(index.size, index.group, "f16" if index.keys.dtype == jnp.float16 else "f32")):
        from jinfer.backends.pallas.indexer import index_and_choose

        return index_and_choose
    return _natively if backend.native else None


def _natively(
    q: jax.Array | None,
    k: jax.Array,
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    index: IndexerCache,
    batch: Batch,
    most: int,
) -> tuple[IndexerCache, list[jax.Array]]:
    heads, halves = 0 if q is None else q.shape[1] // index.size, index.keys.dtype == jnp.float16
    keys, parts, *chosen = batch.rows.backend.kernel("indexer")(
        [index.keys, index.parts, rotation.table, batch.spans, batch.pages, q, k, *(norm.weight for norm in norms)],
        [jax.ShapeDtypeStruct((len(k), most), jnp.int32)] if heads else [],
        integers=[heads, index.size, index.group, most, rotation.interleaved, halves],
        reals=[norm.epsilon for norm in norms],
        updated=2,
    )
    return IndexerCache(keys, parts), chosen


def _best(q: jax.Array, index: IndexerCache, batch: Batch, most: int) -> jax.Array:
    """Keeps the best so far over the pages in use, so that nothing grows with the size of the pool."""
    (spans, positions), stride = batch.places().T, _PAGES_AT_ONCE * PAGE_TOKENS // index.group
    complete = (positions[:, None] + 1) // index.group

    def add_span(span: jax.Array, state: Any) -> Any:
        own = jnp.where(spans[:, None] == span, complete, 0)

        def add_pages(step: jax.Array, state: Any) -> Any:
            pages = jnp.take(batch.pages[span], step * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE), mode="clip")
            keys, groups = index.keys[pages].astype(jnp.float32), step * stride + jnp.arange(stride)
            scores = jnp.einsum("thd,pdg->thpg", q, keys, precision="highest").reshape(len(q), -1, stride)
            scores = jnp.where(groups < own, jnp.where(scores > 0, scores, 0).sum(axis=1), -1)
            best, ranks = jax.lax.top_k(jnp.hstack([state[0], scores]), most)  # it keeps equals in their order
            groups = jnp.hstack([state[1], jnp.broadcast_to(groups, scores.shape)])
            return best, jnp.take_along_axis(groups, ranks, axis=1)

        return jax.lax.fori_loop(0, -(-own.max() // stride), add_pages, state)

    start = jnp.full((len(q), most), -1.0, jnp.float32), jnp.full((len(q), most), 2**31 - 1, jnp.int32)
    return jnp.sort(jax.lax.fori_loop(0, len(batch.spans), add_span, start)[1], axis=1)
