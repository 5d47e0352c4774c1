"""Verifies draft tokens. Every row is sampled as plain decoding would sample it, and drafts are accepted while they
equal the samples. So a draft can change the number of steps, and nothing else. Plain decoding is the case of no drafts.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.ops.batch import Array
from jinfer.ops.token_buffer import UNREAD, DeviceTokenBuffer

REJECTED = -3  # in place of a token, for a row that is skipped or follows a wrong draft

# Takes [R, 3] of slot, position and DRY's reach, and the history. Returns tokens [R], or negative reasons for none.
Sample = Callable[[jax.Array, jax.Array], jax.Array]


class SampleRow(NamedTuple):
    """Describes a row of logits. The rows of one sequence lie together, from depth 0 on."""

    slot: int
    depth: int = 0  # the number of draft tokens before it
    reach: int = 0  # the longest run that DRY counts
    draft: int = UNREAD  # the last of those draft tokens, unless the token buffer has it already


SKIPPED_ROW = SampleRow(slot=-1)


def verify(
    sample: Sample, rows: Array, token_buffer: DeviceTokenBuffer, end_ids: Collection[int]
) -> tuple[jax.Array, DeviceTokenBuffer]:
    """Samples and verifies `rows`, a table [R, 4] of `SampleRow`.

    It returns each row's token or REJECTED, and the token buffer with its cursors on the last accepted tokens.
    """
    slot, depth, reach, draft = jnp.asarray(rows).T
    slot = jnp.where(token_buffer.ended[slot], -1, slot)
    position = token_buffer.cursors[slot] + 1 + depth
    history = _put(token_buffer.history, (slot, position - 1), draft, where=draft != UNREAD)
    sampled = sample(jnp.stack([slot, position, reach], axis=1), history)

    ends = (sampled < 0) | (sampled[:, None] == np.array(sorted(end_ids), np.int32)).any(axis=1)
    draft_matches = (jnp.roll(sampled, 1) == history[slot, position - 1]) & ~jnp.roll(ends, 1)
    row = jnp.arange(len(slot))
    depends_on = (row <= row[:, None]) & (row > (row - depth)[:, None])  # [R, R]: the drafts of each row's own past
    is_accepted = (slot >= 0) & (draft_matches | ~depends_on).all(axis=1)
    is_last = is_accepted & ~jnp.roll(is_accepted & (depth > 0), -1)
    return jnp.where(is_accepted, sampled, REJECTED), DeviceTokenBuffer(
        _put(history, (slot, position), jnp.maximum(sampled, 0), where=is_last),
        _put(token_buffer.cursors, (slot,), position, where=is_last),
        _put(token_buffer.ended, (slot,), ends, where=is_last),
    )


def sample_drafts(sample: Sample, rows: Array, token_buffer: DeviceTokenBuffer) -> tuple[jax.Array, DeviceTokenBuffer]:
    """Samples a draft token for each row of a drafter's logits, with the noise that the target's sample will have."""
    slot, depth, reach, _ = jnp.asarray(rows).T
    position = token_buffer.cursors[slot] + 1 + depth
    drafts = jnp.maximum(sample(jnp.stack([slot, position, reach], axis=1), token_buffer.history), 0)
    history = _put(token_buffer.history, (slot, position), drafts, where=slot >= 0)
    return drafts, token_buffer._replace(history=history)


def _put(array: jax.Array, index: tuple[jax.Array, ...], values: jax.Array, where: jax.Array) -> jax.Array:
    target = array.at[jnp.where(where, index[0], -1), *index[1:]]
    return target.set(values, mode="drop", wrap_negative_indices=False)
