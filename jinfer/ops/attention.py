"""Causal attention over the paged pool, with the heads' norms, RoPE and the store of new keys and values."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.matrix import Norm, normalise
from jinfer.ops.pool import PAGE_TOKENS, Pool
from jinfer.ops.rope import Rotation, rotate


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, q_norm: Norm, k_norm: Norm, rotation: Rotation, pool: Pool, batch: Batch
) -> tuple[jax.Array, Pool]:
    """q [T, heads * d], k and v [T, KV heads * d] -> [T, heads * d], and the pool with k and v in it."""
    if batch.rows.backend.native:
        keys, values, out = batch.rows.backend.kernel("attention")(
            [pool.keys, pool.values, q, k, v, rotation.table, batch.spans, batch.pages, q_norm.weight, k_norm.weight],
            [jax.ShapeDtypeStruct(q.shape, jnp.float32)],
            integers=[rotation.interleaved],
            reals=[q_norm.epsilon, k_norm.epsilon],
            updated=2,
        )
        return out, Pool(keys, values)

    batch = jax.tree.map(jnp.asarray, batch)
    q, k, v = (x.reshape(len(x), -1, pool.values.shape[-1]) for x in (q, k, v))
    first, count, _ = batch.spans.T
    row = jnp.arange(len(q))[:, None]
    membership = (row >= first) & (row < first + count)  # [T, S]
    pool = _store(rotate(normalise(k, k_norm), rotation), v, membership, pool, batch)
    return _read(rotate(normalise(q, q_norm), rotation), membership, pool, batch).reshape(len(q), -1), pool


def _store(k: jax.Array, v: jax.Array, membership: jax.Array, pool: Pool, batch: Batch) -> Pool:
    page = batch.pages[membership.argmax(axis=1), batch.positions // PAGE_TOKENS]
    page, slot = jnp.where(membership.any(axis=1), page, len(pool.keys)), batch.positions % PAGE_TOKENS
    return Pool(
        pool.keys.at[page, :, :, slot].set(k.astype(pool.keys.dtype), mode="drop"),
        pool.values.at[page, :, slot, :].set(v.astype(pool.values.dtype), mode="drop"),
    )


def _read(q: jax.Array, membership: jax.Array, pool: Pool, batch: Batch) -> jax.Array:
    """A running softmax over the pages in use, so that nothing grows with the size of the pool."""
    tokens, _, size = q.shape
    q = q.reshape(tokens, pool.keys.shape[1], -1, size) * size**-0.5

    def add_span(span: jax.Array, state: Any) -> Any:
        _, count, start = batch.spans[span]

        def add_page(index: jax.Array, state: Any) -> Any:
            top, mass, total = state
            page, positions = batch.pages[span, index], index * PAGE_TOKENS + jnp.arange(PAGE_TOKENS)
            keys = pool.keys[page].astype(jnp.float32)
            values = jnp.where(positions[:, None] < start + count, pool.values[page].astype(jnp.float32), 0)
            seen = membership[:, span, None] & (positions <= batch.positions[:, None])
            scores = jnp.einsum("thgd,hdp->thgp", q, keys, precision="highest")
            scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            added = jnp.einsum("thgp,hpd->thgd", weights, values, precision="highest")
            return new_top, mass * decay + weights.sum(axis=-1, keepdims=True), total * decay + added

        return jax.lax.fori_loop(0, -(-(start + count) // PAGE_TOKENS), add_page, state)

    zeros = jnp.zeros_like(q[..., :1])
    _, mass, total = jax.lax.fori_loop(0, len(batch.spans), add_span, (zeros - 1e30, zeros, jnp.zeros_like(q)))
    return total / mass
