"""Paged attention, fused with the heads' norms, RoPE and the store of new keys and values in the KV cache."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch
from jinfer.ops.dispatch import op
from jinfer.ops.kv_cache import PAGE_TOKENS, KVCache, decode, encode
from jinfer.ops.matrix import NO_NORM, QKNorms, RMSNorm, rms_norm
from jinfer.ops.rope import Rotation, rotate
from jinfer.ops.softmax import OnlineSoftmax
from jinfer.ops.sparse_attention import read_chosen

_PAGES_AT_ONCE = 8  # in the reference


@dataclass(frozen=True)
class AttentionMask:
    """Says which keys of its sequence a row sees."""

    causal: bool = True  # if not, a row also sees the later rows of its span
    window: int = 0  # a sliding window of so many positions, or 0 for none; the pages behind it are not read

    def bounds(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the first and the last position that each row sees, both int32 [T]. The last is -1 for padding."""
        span, position = batch.locate_rows()
        first = jnp.maximum(position + 1 - self.window, 0) if self.window else jnp.zeros_like(position)
        if self.causal:
            return first, position
        last_of_span = batch.start_positions + batch.row_counts - 1
        return first, jnp.where(position < 0, -1, last_of_span[span])


CAUSAL = AttentionMask()


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    norms: QKNorms,
    rotation: Rotation,
    cache: KVCache,
    batch: Batch,
    gated: bool = False,
    mask: AttentionMask = CAUSAL,
    chosen: jax.Array | None = None,
) -> tuple[jax.Array, KVCache]:
    """Stores k and v [T, KV heads * d] in the KV cache, and attends with q [T, heads * d]. Returns [T, heads * d].

    If `gated`, q is twice as wide: each head's query is followed by d gates, whose sigmoids scale its output.
    With sparse attention, a row sees only the groups that the indexer has `chosen`, and its own unfinished one.
    """
    return attention(q, k, v, norms, rotation, cache, batch, gated, mask, chosen)


def store_kv(
    k: jax.Array, v: jax.Array, key_norm: RMSNorm, rotation: Rotation, cache: KVCache, batch: Batch
) -> KVCache:
    """Stores k and v as `attend` does, without attending."""
    return attention(None, k, v, (NO_NORM, key_norm), rotation, cache, batch, gated=False, mask=CAUSAL, chosen=None)[1]


@op
def attention(
    q: jax.Array | None,
    k: jax.Array,
    v: jax.Array,
    norms: QKNorms,
    rotation: Rotation,
    cache: KVCache,
    batch: Batch,
    gated: bool,
    mask: AttentionMask,
    chosen: jax.Array | None,
) -> tuple[Any, KVCache]:
    """Computes `attend`. Without q, the output is None."""
    query_norm, key_norm = norms
    cache = _store(k, v, key_norm, rotation, cache, batch)
    if q is None:
        return None, cache
    size = cache.head_size
    q = q.reshape(len(q), count_heads(q, size, gated), -1)
    queries = rotate(rms_norm(q[..., :size], query_norm), rotation)
    batch = jax.tree.map(jnp.asarray, batch)
    out = _read(queries, cache, batch, mask) if chosen is None else read_chosen(queries, cache, batch, chosen)
    if gated:
        out = out * jax.nn.sigmoid(q[..., size:])
    return out.reshape(len(q), -1), cache


def count_heads(q: jax.Array | None, head_size: int, gated: bool) -> int:
    if q is None:
        return 0
    return q.shape[1] // (2 * head_size if gated else head_size)


def _store(k: jax.Array, v: jax.Array, key_norm: RMSNorm, rotation: Rotation, cache: KVCache, batch: Batch) -> KVCache:
    k = k.reshape(len(k), -1, cache.head_size)
    v = v.reshape(len(v), -1, cache.head_size)
    keys = encode(rotate(rms_norm(k, key_norm), rotation), cache.keys.type)
    values = encode(v, cache.values.type)
    span, positions = batch.locate_rows()
    page = jnp.asarray(batch.pages)[span, positions // PAGE_TOKENS]
    page = jnp.where(positions < 0, len(cache.keys.data), page)  # out of bounds, so padding is dropped
    slot = positions % PAGE_TOKENS
    value_place = jnp.s_[page, :, slot, :]
    key_place = value_place if cache.index else jnp.s_[page, :, :, slot]
    return cache.replace(
        keys=jax.tree.map(lambda old, new: old.at[key_place].set(new, mode="drop"), cache.keys, keys),
        values=jax.tree.map(lambda old, new: old.at[value_place].set(new, mode="drop"), cache.values, values),
    )


def _read(q: jax.Array, cache: KVCache, batch: Batch, mask: AttentionMask) -> jax.Array:
    """Attends over the pages in use, a few at a time, so that nothing grows with the size of the KV cache."""
    tokens, heads, size = q.shape
    stride = _PAGES_AT_ONCE * PAGE_TOKENS
    q = q.reshape(tokens, cache.kv_heads, -1, size) * size**-0.5
    firsts, lasts = mask.bounds(batch)
    spans, _ = batch.locate_rows()
    span_firsts = firsts[batch.first_rows]
    span_ends = jnp.where(batch.row_counts > 0, batch.start_positions + batch.row_counts, 0)

    def add_span(span: jax.Array, softmax: OnlineSoftmax) -> Any:
        own = (spans == span) & (lasts >= 0)
        first = span_firsts[span]
        end = span_ends[span]

        def add_pages(index: jax.Array, softmax: OnlineSoftmax) -> Any:
            pages = jnp.take(batch.pages[span], index * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE), mode="clip")
            stored = index * stride + jnp.arange(stride)
            keys = decode(jax.tree.map(lambda array: jnp.hstack(array[pages].mT), cache.keys))
            values = decode(jax.tree.map(lambda array: jnp.hstack(array[pages]), cache.values))
            values = jnp.where(((stored >= first) & (stored < end))[:, None], values, 0)
            seen = own[:, None] & (stored >= firsts[:, None]) & (stored <= lasts[:, None])
            scores = jnp.einsum("thgd,hpd->thgp", q, keys, precision="highest")
            scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
            updated = softmax.add(scores, values, "thgp,hpd->thgd")
            return jax.tree.map(lambda new, old: jnp.where(own[:, None, None, None], new, old), updated, softmax)

        return jax.lax.fori_loop(first // stride, -(-end // stride), add_pages, softmax)

    softmax = jax.lax.fori_loop(0, len(batch.spans), add_span, OnlineSoftmax.start(q))
    return softmax.result().reshape(tokens, heads, size)
