"""A window [slots, K, ...] is recurrent state that holds each sequence's last K rows of some input, oldest first.

What it holds for the positions before 0 is never read. Spans are as for the delta net: any may be empty or tentative.
"""

import math

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Array, Batch


def earlier(window: jax.Array, x: Array, back: int, fill: float, batch: Batch) -> jax.Array:
    """x [T, ...] -> what lies so many positions `back` from each row, or `fill` before the start."""
    (span, position), row, kept = batch.places().T, jnp.arange(len(x)), window.shape[1]
    (first, _, _, slot), x = jnp.asarray(batch.spans)[span].T, jnp.asarray(x)
    index, each = row - first - back, (slice(None), *[None] * (x.ndim - 1))
    old = jnp.asarray(window)[jnp.maximum(slot, ~slot), jnp.clip(kept + index, 0, kept - 1)]
    return jnp.where((position >= back)[each], jnp.where((index >= 0)[each], x[row - back], old), fill)


def slide(window: jax.Array, x: Array, batch: Batch) -> jax.Array:
    """The window after the rows x [T, ...], whose elements have four bytes."""
    slots, kept, *shape = window.shape
    if batch.rows.backend.native:
        kernel = batch.rows.backend.kernel("slide")
        return kernel([window, batch.spans, x], [], integers=[kept, math.prod(shape)], updated=1)[0]
    (first, count, _, slot), window = jnp.asarray(batch.spans).T[..., None], jnp.asarray(window)
    index = count - kept + jnp.arange(kept)  # [S, K], among the span's rows
    old = window[jnp.maximum(slot, 0), jnp.minimum(kept + index, kept - 1)]
    new = jnp.where((index >= 0)[(..., *[None] * len(shape))], jnp.asarray(x)[first + index], old)
    return window.at[jnp.where((count > 0) & (slot >= 0), slot, slots)[:, 0]].set(new, mode="drop")
