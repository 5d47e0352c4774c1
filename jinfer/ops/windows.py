"""A window [slots, K, ...] is recurrent state that holds each sequence's last K rows of some input, oldest first.

What it holds for the positions before 0 is never read. Any span may be empty or tentative.
"""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Array, Batch
from jinfer.ops.dispatch import op


def earlier(window: jax.Array, x: Array, back: int, fill: float, batch: Batch) -> jax.Array:
    """Returns the input so many positions `back` from each row of x [T, ...], or `fill` before the start."""
    x = jnp.asarray(x)
    span, position = batch.locate_rows()
    row = jnp.arange(len(x))
    kept = window.shape[1]
    index = row - batch.first_rows[span] - back  # among the span's rows
    old = jnp.asarray(window)[batch.state_slots[span], jnp.clip(kept + index, 0, kept - 1)]
    return _select(position >= back, _select(index >= 0, x[row - back], old), fill)


@op
def slide(window: jax.Array, x: Array, batch: Batch) -> jax.Array:
    """Returns the window after the rows x [T, ...], whose elements have four bytes."""
    window = jnp.asarray(window)
    slots, kept = window.shape[:2]
    index = batch.row_counts[:, None] - kept + jnp.arange(kept)  # [S, K], among the span's rows
    old = window[batch.state_slots[:, None], jnp.minimum(kept + index, kept - 1)]
    new = _select(index >= 0, jnp.asarray(x)[batch.first_rows[:, None] + index], old)
    is_written = (batch.row_counts > 0) & ~batch.is_tentative
    return window.at[jnp.where(is_written, batch.state_slots, slots)].set(new, mode="drop")


def _select(condition: jax.Array, chosen: jax.Array, other: jax.Array | float) -> jax.Array:
    """Works as `jnp.where` does, for a condition on the leading axes."""
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, chosen.ndim)), chosen, other)
