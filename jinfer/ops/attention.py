"""Attention over the paged pool, with the heads' norms, RoPE and the store of new keys and values."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.catalogue import Kernel, attention
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch
from jinfer.ops.kv_cache import PAGE_TOKENS, KVCache, KVPages, decode, encode
from jinfer.ops.matrix import NO_NORM, RMSNorm, normalise
from jinfer.ops.rope import Rotation, rotate
from jinfer.ops.sparse_attention import read_chosen

_PAGES_AT_ONCE = 8  # in the reference


@dataclass(frozen=True)
class AttentionMask:
    """Which keys of its sequence a row sees."""

    causal: bool = True  # if not, the later rows of its span too
    window: int = 0  # if not 0, none that is so many positions behind it, or more. Their pages are not read.

    def bounds(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """int32 [T] each: the first and the last position that a row sees. The last is -1 for padding."""
        (span, position), (_, count, start, _) = batch.places().T, jnp.asarray(batch.spans).T
        first = jnp.maximum(position + 1 - self.window, 0) if self.window else jnp.zeros_like(position)
        return first, position if self.causal else jnp.where(position < 0, -1, (start + count - 1)[span])


CAUSAL = AttentionMask()


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    pool: KVCache,
    batch: Batch,
    gated: bool = False,
    mask: AttentionMask = CAUSAL,
    chosen: jax.Array | None = None,
) -> tuple[jax.Array, KVCache]:
    """q [T, heads * d], k and v [T, KV heads * d] -> [T, heads * d], and the pool with k and v in it.

    If `gated`, q is twice as wide: each head's query is followed by d gates, whose sigmoids scale its output.
    In a pool with an index, a row sees only the groups that the indexer has `chosen`, and its own unfinished one.
    """
    size, backend = pool.head_size, batch.rows.backend
    heads = q.shape[1] // size // (1 + gated)
    if backend.native:
        pool, (out,) = _natively([q, k, v], norms, rotation, pool, batch, heads, gated, mask, chosen)
        return out, pool

    kernel = _kernel(pool, heads // pool.keys.data.shape[1])
    if backend.runs(kernel):
        from jinfer.backends.pallas.attention import attend_paged

        return attend_paged([q, k, v], norms, rotation, pool, batch, heads, gated, mask, chosen, kernel)

    q, pool = q.reshape(len(q), heads, -1), _store(k, v, norms[1], rotation, pool, batch)
    queries, batch = rotate(normalise(q[..., :size], norms[0]), rotation), jax.tree.map(jnp.asarray, batch)
    out = _read(queries, pool, batch, mask) if chosen is None else read_chosen(queries, pool, batch, chosen)
    return (out * jax.nn.sigmoid(q[..., size:]) if gated else out).reshape(len(q), -1), pool


def store_kv(k: jax.Array, v: jax.Array, key_norm: RMSNorm, rotation: Rotation, pool: KVCache, batch: Batch) -> KVCache:
    """The pool that `attend` leaves."""
    if batch.rows.backend.native:
        return _natively([None, k, v], (NO_NORM, key_norm), rotation, pool, batch, 0, False, CAUSAL, None)[0]
    if _has_pallas_store(pool, batch.rows.backend):
        from jinfer.backends.pallas.attention import store_paged

        return store_paged(k, v, key_norm, rotation, pool, batch)
    return _store(k, v, key_norm, rotation, pool, batch)


def _kernel(pool: KVCache, group: int) -> Kernel:
    return attention(pool.head_size, group, (pool.keys.type, pool.values.type), pool.index.group if pool.index else 0)


def _has_pallas_store(pool: KVCache, backend: Backend) -> bool:
    """The store is checked with each attention kernel for such a pool, whatever its group of heads."""
    groups = {int(kernel.details[1]) for kernel in backend.proven or () if kernel.operation == "attention"} | {1}
    return any(backend.runs(_kernel(pool, group)) for group in groups)


def _natively(
    qkv: list[jax.Array | None],
    norms: tuple[RMSNorm, RMSNorm],
    rotation: Rotation,
    pool: KVCache,
    batch: Batch,
    heads: int,
    gated: bool,
    mask: AttentionMask,
    chosen: jax.Array | None,
) -> tuple[KVCache, list[jax.Array]]:
    """Without heads of queries there is no output."""
    size, keys, values = pool.head_size, pool.keys, pool.values
    stored, types = [keys.data, keys.scales, values.data, values.scales], [keys.type_index, values.type_index]
    integers = [heads, keys.data.shape[1], size, rotation.interleaved, *types, gated, mask.causal, mask.window]
    if pool.index:
        integers += [pool.index.group, 0 if chosen is None else chosen.shape[1]]
    new = batch.rows.backend.kernel("sparse_attention" if pool.index else "attention")(
        [*stored, rotation.table, batch.spans, batch.pages, *qkv, *(norm.weight for norm in norms), chosen],
        [jax.ShapeDtypeStruct((len(rotation.table), heads * size), jnp.float32)] if heads else [],
        integers=integers,
        reals=[norm.epsilon for norm in norms],
        updated=4,
    )
    pool = pool.replace(keys=KVPages(new[0], new[1], keys.type), values=KVPages(new[2], new[3], values.type))
    return pool, list(new[4:])


def _store(k: jax.Array, v: jax.Array, key_norm: RMSNorm, rotation: Rotation, pool: KVCache, batch: Batch) -> KVCache:
    k, v = (x.reshape(len(x), -1, pool.head_size) for x in (k, v))
    k, (span, positions) = rotate(normalise(k, key_norm), rotation), batch.places().T
    page, slot = jnp.asarray(batch.pages)[span, positions // PAGE_TOKENS], positions % PAGE_TOKENS
    page = jnp.where(positions < 0, len(pool.keys.data), page)
    k_new, v_new = encode(k, pool.keys.type), encode(v, pool.values.type)
    row, column = jnp.s_[page, :, slot, :], jnp.s_[page, :, :, slot]
    key = row if pool.index else column
    return pool.replace(
        keys=jax.tree.map(lambda old, new: old.at[key].set(new, mode="drop"), pool.keys, k_new),
        values=jax.tree.map(lambda old, new: old.at[row].set(new, mode="drop"), pool.values, v_new),
    )


def _read(q: jax.Array, pool: KVCache, batch: Batch, mask: AttentionMask) -> jax.Array:
    """A running softmax over the pages in use, so that nothing grows with the size of the pool."""
    (tokens, heads, size), stride = q.shape, _PAGES_AT_ONCE * PAGE_TOKENS
    q = q.reshape(tokens, pool.keys.data.shape[1], -1, size) * size**-0.5
    (firsts, lasts), spans = mask.bounds(batch), batch.places()[:, 0]

    def add_span(span: jax.Array, state: Any) -> Any:
        row, count, start, _ = batch.spans[span]
        own, first, end = (spans == span) & (lasts >= 0), firsts[row], jnp.where(count > 0, start + count, 0)

        def add_pages(index: jax.Array, state: Any) -> Any:
            top, mass, total = state
            pages = jnp.take(batch.pages[span], index * _PAGES_AT_ONCE + jnp.arange(_PAGES_AT_ONCE), mode="clip")
            stored = index * stride + jnp.arange(stride)
            keys = decode(jax.tree.map(lambda array: jnp.hstack(array[pages].mT), pool.keys))
            values = decode(jax.tree.map(lambda array: jnp.hstack(array[pages]), pool.values))
            values = jnp.where(((stored >= first) & (stored < end))[:, None], values, 0)
            seen = own[:, None] & (stored >= firsts[:, None]) & (stored <= lasts[:, None])
            scores = jnp.einsum("thgd,hpd->thgp", q, keys, precision="highest")
            scores = jnp.where(seen[:, None, None], scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            added = jnp.einsum("thgp,hpd->thgd", weights, values, precision="highest")
            updated = new_top, mass * decay + weights.sum(axis=-1, keepdims=True), total * decay + added
            return jax.tree.map(lambda new, old: jnp.where(own[:, None, None, None], new, old), updated, state)

        return jax.lax.fori_loop(first // stride, -(-end // stride), add_pages, state)

    zeros = jnp.zeros_like(q[..., :1])
    _, mass, total = jax.lax.fori_loop(0, len(batch.spans), add_span, (zeros - 1e30, zeros, jnp.zeros_like(q)))
    return (total / mass).reshape(tokens, heads, size)
