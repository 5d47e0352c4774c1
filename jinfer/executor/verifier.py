"""The one verifier. Every row is sampled as plain decoding would sample it, and drafts stand while they equal the
samples. So a draft can change the number of steps, and nothing else. A step without drafts is the smallest case.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.ops.batch import Array
from jinfer.ops.token_buffer import UNREAD, DeviceTokenBuffer

REJECTED = -3  # in place of a token, for a row that follows a wrong draft

# Draws [R, 3] of slot, position and DRY's reach, and the history -> tokens [R], or negative reasons why there is none.
Sample = Callable[[jax.Array, jax.Array], jax.Array]


class SampleRow(NamedTuple):
    """A row of logits. Those of one sequence lie together, from depth 0 on, and a slot of -1 skips the row."""

    slot: int
    depth: int = 0  # the drafts before it
    reach: int = 0  # the longest run that DRY counts
    draft: int = UNREAD  # the last of those drafts, unless it is on the tape already


def verify(
    sample: Sample, draws: Array, tape: DeviceTokenBuffer, end_ids: Collection[int]
) -> tuple[jax.Array, DeviceTokenBuffer]:
    """draws [R, 4] -> each row's token or REJECTED, and the tape with its cursors on the last tokens that stand."""
    slot, depth, reach, draft = jnp.asarray(draws).T
    slot = jnp.where(tape.ended[slot], -1, slot)
    position, row = tape.cursors[slot] + 1 + depth, jnp.arange(len(slot))
    history = _put(tape.history, (slot, position - 1), draft, draft != UNREAD)
    drawn = sample(jnp.stack([slot, position, reach], axis=1), history)

    ends = (drawn < 0) | (drawn[:, None] == np.array(sorted(end_ids), np.int32)).any(axis=1)
    follows = (jnp.roll(drawn, 1) == history[slot, position - 1]) & ~jnp.roll(ends, 1)
    since_first = (row <= row[:, None]) & (row > (row - depth)[:, None])
    stands = (slot >= 0) & (follows | ~since_first).all(axis=1)
    is_last = stands & ~jnp.roll(stands & (depth > 0), -1)
    return jnp.where(stands, drawn, REJECTED), DeviceTokenBuffer(
        _put(history, (slot, position), jnp.maximum(drawn, 0), is_last),
        _put(tape.cursors, (slot,), position, is_last),
        _put(tape.ended, (slot,), ends, is_last),
    )


def guess(sample: Sample, draws: Array, tape: DeviceTokenBuffer) -> tuple[jax.Array, DeviceTokenBuffer]:
    """Writes a draft for each row of a drafter's logits. It has the noise that the target's draw will have."""
    slot, depth, reach, _ = jnp.asarray(draws).T
    position = tape.cursors[slot] + 1 + depth
    drafts = jnp.maximum(sample(jnp.stack([slot, position, reach], axis=1), tape.history), 0)
    return drafts, tape._replace(history=_put(tape.history, (slot, position), drafts, slot >= 0))


def _put(array: jax.Array, index: tuple[jax.Array, ...], values: jax.Array, wanted: jax.Array) -> jax.Array:
    place = array.at[jnp.where(wanted, index[0], -1), *index[1:]]
    return place.set(values, mode="drop", wrap_negative_indices=False)
