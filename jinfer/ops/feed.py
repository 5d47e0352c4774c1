"""Completes a batch on the device with tokens that the host has not read yet."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.ops.batch import Array

UNREAD = -1  # stands for such a token, which is the first of its span


def feed(
    tokens: Array, spans: Array, history: Array, end_ids: Collection[int], spare_slot: int
) -> tuple[jax.Array, jax.Array]:
    """A batch's tokens and spans, and the sampler's history [slots, context] -> the tokens and spans to run.

    A token may turn out to end its reply, or to be no token at all. Its span then runs in `spare_slot`, so that its
    sequence keeps the recurrent state that it would have without this step.
    """
    tokens, spans = jnp.asarray(tokens), jnp.asarray(spans)
    row, count, position, slot = spans.T
    unread, drawn = (count > 0) & (tokens[row] == UNREAD), jnp.asarray(history)[slot, position]
    ended = (drawn < 0) | (drawn[:, None] == np.array(sorted(end_ids), np.int32)).any(axis=1)
    tokens = tokens.at[jnp.where(unread, row, len(tokens))].set(jnp.maximum(drawn, 0), mode="drop")
    return tokens, spans.at[:, 3].set(jnp.where(unread & ended, spare_slot, slot))
