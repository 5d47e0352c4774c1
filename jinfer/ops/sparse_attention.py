"""The reference for sparse attention, which reads only the tokens that the indexer has chosen."""

from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import PAGE_TOKENS, KVCache, decode

_TOKENS_AT_ONCE = 16  # for each row


def lists_of(chosen: jax.Array, positions: jax.Array, group: int) -> tuple[jax.Array, jax.Array]:
    """Each row's `chosen` groups and then its unfinished one, as int32 [T, one more]; and how many tokens that is."""
    complete, rest = jnp.divmod(positions + 1, group)
    taken, ranks = jnp.minimum(complete, chosen.shape[1]), jnp.arange(chosen.shape[1] + 1)
    return jnp.where(ranks < taken[:, None], jnp.pad(chosen, ((0, 0), (0, 1))), complete[:, None]), taken * group + rest


def read_chosen(q: jax.Array, pool: KVCache, batch: Batch, chosen: jax.Array) -> jax.Array:
    """q [T, heads, d] -> [T, heads, d]. A running softmax over each row's list."""
    assert pool.index
    (tokens, heads, size), group, (spans, positions) = q.shape, pool.index.group, batch.places().T
    q = q.reshape(tokens, pool.keys.data.shape[1], -1, size) * size**-0.5
    lists, counts = lists_of(chosen, positions, group)
    counts = counts[:, None]

    def add_tokens(step: jax.Array, state: Any) -> Any:
        top, mass, total = state
        listed = step * _TOKENS_AT_ONCE + jnp.arange(_TOKENS_AT_ONCE)
        rank, within = jnp.divmod(jnp.clip(listed, 0, jnp.maximum(counts - 1, 0)), group)
        page, slot = jnp.divmod(jnp.take_along_axis(lists, rank, axis=1) * group + within, PAGE_TOKENS)
        page = batch.pages[spans[:, None], page]
        keys, values = map(decode, jax.tree.map(lambda array: array[page, :, slot], (pool.keys, pool.values)))
        scores = jnp.einsum("thgd,tphd->thgp", q, keys, precision="highest")
        scores = jnp.where((listed < counts)[:, None, None], scores, -jnp.inf)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
        added = jnp.einsum("thgp,tphd->thgd", weights, values, precision="highest")
        return new_top, mass * decay + weights.sum(axis=-1, keepdims=True), total * decay + added

    zeros, steps = jnp.zeros_like(q[..., :1]), -(-counts.max() // _TOKENS_AT_ONCE)
    _, mass, total = jax.lax.fori_loop(0, steps, add_tokens, (zeros - 1e30, zeros, jnp.zeros_like(q)))
    return (total / mass).reshape(tokens, heads, size)
