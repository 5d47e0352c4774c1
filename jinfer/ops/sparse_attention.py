"""The reference for sparse attention, which reads only the tokens that the indexer has chosen."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import PAGE_TOKENS, KVCache, decode
from jinfer.ops.softmax import OnlineSoftmax

_TOKENS_AT_ONCE = 16  # for each row


def groups_to_read(chosen: jax.Array, positions: jax.Array, group: int) -> tuple[jax.Array, jax.Array]:
    """Lists each row's `chosen` groups and then its unfinished one, and counts the tokens in them."""
    complete, rest = jnp.divmod(positions + 1, group)
    taken = jnp.minimum(complete, chosen.shape[1])
    is_chosen = jnp.arange(chosen.shape[1] + 1) < taken[:, None]
    groups = jnp.where(is_chosen, jnp.pad(chosen, ((0, 0), (0, 1))), complete[:, None])
    return groups, taken * group + rest


def read_chosen(q: jax.Array, cache: KVCache, batch: Batch, chosen: jax.Array) -> jax.Array:
    """Attends with q [T, heads, d] over each row's own list of tokens."""
    assert cache.index
    tokens, heads, size = q.shape
    group = cache.index.group
    spans, positions = batch.locate_rows()
    q = q.reshape(tokens, cache.kv_heads, -1, size) * size**-0.5
    groups, counts = groups_to_read(chosen, positions, group)
    counts = counts[:, None]

    def add_tokens(step: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
        listed = step * _TOKENS_AT_ONCE + jnp.arange(_TOKENS_AT_ONCE)
        rank, within = jnp.divmod(jnp.clip(listed, 0, jnp.maximum(counts - 1, 0)), group)
        page, slot = jnp.divmod(jnp.take_along_axis(groups, rank, axis=1) * group + within, PAGE_TOKENS)
        page = batch.pages[spans[:, None], page]
        keys = decode(jax.tree.map(lambda array: array[page, :, slot], cache.keys))
        values = decode(jax.tree.map(lambda array: array[page, :, slot], cache.values))
        scores = jnp.einsum("thgd,tphd->thgp", q, keys, precision="highest")
        scores = jnp.where((listed < counts)[:, None, None], scores, -jnp.inf)
        return softmax.add(scores, values, "thgp,tphd->thgd")

    steps = -(-counts.max() // _TOKENS_AT_ONCE)
    softmax = jax.lax.fori_loop(0, steps, add_tokens, OnlineSoftmax.start(q))
    return softmax.result().reshape(tokens, heads, size)
