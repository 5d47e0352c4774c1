"""Causal attention over the paged pool, with the heads' norms, RoPE and the store of new keys and values."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.gpu.catalogue import attention
from jinfer.ops.matrix import Norm, normalise
from jinfer.ops.pool import PAGE_TOKENS, Paged, Pool, decode, encode
from jinfer.ops.rope import Rotation, rotate

_PAGES_AT_ONCE = 8  # in the reference


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    norms: tuple[Norm, Norm],
    rotation: Rotation,
    pool: Pool,
    batch: Batch,
    gated: bool = False,
) -> tuple[jax.Array, Pool]:
    """q [T, heads * d], k and v [T, KV heads * d] -> [T, heads * d], and the pool with k and v in it.

    If `gated`, q is twice as wide: each head's query is followed by d gates, whose sigmoids scale its output.
    """
    size, keys, values = pool.head_size, pool.keys, pool.values
    heads = q.shape[1] // size // (1 + gated)
    if batch.rows.backend.native:
        stored = [keys.data, keys.scales, values.data, values.scales]
        *new, out = batch.rows.backend.kernel("attention")(
            [*stored, rotation.table, batch.spans, batch.pages, q, k, v, *(norm.weight for norm in norms)],
            [jax.ShapeDtypeStruct((len(q), heads * size), jnp.float32)],
            integers=[heads, k.shape[1] // size, size, rotation.interleaved, keys.type_index, values.type_index, gated],
            reals=[norm.epsilon for norm in norms],
            updated=4,
        )
        return out, Pool(Paged(new[0], new[1], keys.type), Paged(new[2], new[3], values.type), size)

    kernel = attention(size, heads // keys.data.shape[1], (keys.type, values.type))
    if batch.rows.backend.runs(kernel):
        from jinfer.ops.gpu.attention import attend_paged

        return attend_paged([q, k, v], norms, rotation, pool, batch, gated, kernel)

    batch = jax.tree.map(jnp.asarray, batch)
    q, k, v = q.reshape(len(q), heads, -1), k.reshape(len(k), -1, size), v.reshape(len(v), -1, size)
    span, positions = batch.places().T
    membership = (span[:, None] == jnp.arange(len(batch.spans))) & (positions[:, None] >= 0)  # [T, S]
    pool = _store(rotate(normalise(k, norms[1]), rotation), v, membership, positions, pool, batch)
    out = _read(rotate(normalise(q[..., :size], norms[0]), rotation), membership, positions, pool, batch)
    return (out * jax.nn.sigmoid(q[..., size:]) if gated else out).reshape(len(q), -1), pool


def _store(k: jax.Array, v: jax.Array, membership: jax.Array, positions: jax.Array, pool: Pool, batch: Batch) -> Pool:
    page = batch.pages[membership.argmax(axis=1), positions // PAGE_TOKENS]
    page, slot = jnp.where(membership.any(axis=1), page, len(pool.keys.data)), positions % PAGE_TOKENS
    k_new, v_new = encode(k, pool.keys.type), encode(v, pool.values.type)
    return pool.replace(
        keys=jax.tree.map(lambda old, new: old.at[page, :, :, slot].set(new, mode="drop"), pool.keys, k_new),
        values=jax.tree.map(lambda old, new: old.at[page, :, slot, :].set(new, mode="drop"), pool.values, v_new),
    )


def _read(q: jax.Array, membership: jax.Array, positions: jax.Array, pool: Pool, batch: Batch) -> jax.Array:
    """A running softmax over the pages in use, so that nothing grows with the size of the pool."""
    (tokens, heads, size), stride = q.shape, _PAGES_AT_ONCE * PAGE_TOKENS
    q = q.reshape(tokens, pool.keys.data.shape[1], -1, size) * size**-0.5

    def add_span(span: jax.Array, state: Any) -> Any:
        _, count, start, _ = batch.spans[span]

        def add_pages(index: jax.Array, state: Any) -> Any:
            top, mass, total = state
            pages = jnp.take(batch.pages[span], index * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE), mode="clip")
            stored = index * stride + jnp.arange(stride)
            keys = decode(jax.tree.map(lambda array: jnp.hstack(array[pages].mT), pool.keys))
            values = decode(jax.tree.map(lambda array: jnp.hstack(array[pages]), pool.values))
            values = jnp.where(stored[:, None] < start + count, values, 0)
            seen = membership[:, span, None] & (stored <= positions[:, None])
            scores = jnp.einsum("thgd,hpd->thgp", q, keys, precision="highest")
            scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            added = jnp.einsum("thgp,hpd->thgd", weights, values, precision="highest")
            updated = new_top, mass * decay + weights.sum(axis=-1, keepdims=True), total * decay + added
            return jax.tree.map(
                lambda new, old: jnp.where(membership[:, span, None, None, None], new, old), updated, state
            )

        return jax.lax.fori_loop(0, -(-(start + count) // stride), add_pages, state)

    zeros = jnp.zeros_like(q[..., :1])
    _, mass, total = jax.lax.fori_loop(0, len(batch.spans), add_span, (zeros - 1e30, zeros, jnp.zeros_like(q)))
    return (total / mass).reshape(tokens, heads, size)
