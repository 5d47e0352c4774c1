"""The running sequences' tokens on the device. With them a batch is completed, and later cut back to the rows that
stand, without waiting for the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch

UNREAD = -1  # stands for a token that only the tape has


class DeviceTokenBuffer(NamedTuple):
    history: jax.Array  # int32 [slots, context]: the tokens that stand, then drafts
    cursors: jax.Array  # int32 [slots]: the position of the last token that stands, which is the next step's anchor
    ended: jax.Array  # bool [slots]: that token ends the reply, or is no token at all

    @classmethod
    def shapes(cls, slots: int, context: int) -> Any:
        like: Any = jax.ShapeDtypeStruct
        return cls(like((slots, context), jnp.int32), like((slots,), jnp.int32), like((slots,), bool))


def feed(batch: Batch, tape: DeviceTokenBuffer) -> Batch:
    """Fills in the chunks of UNREAD tokens, whose positions count from the cursor.

    One whose reply has ended becomes tentative, so that it leaves no trace.
    """
    tokens, (first, count, start, stored) = jnp.asarray(batch.tokens), jnp.asarray(batch.spans).T
    slot, is_unread = jnp.maximum(stored, ~stored), (count > 0) & (tokens[first] == UNREAD)
    shift, (span, position) = jnp.where(is_unread, tape.cursors[slot], 0), batch.places().T
    return batch.replace(
        tokens=jnp.where(tokens == UNREAD, tape.history[slot[span], position + shift[span]], tokens),
        coordinates=batch.coordinates + shift[span, None],
        spans=jnp.stack([first, count, start + shift, jnp.where(is_unread & tape.ended[slot], ~slot, stored)], axis=1),
    )


def kept(batch: Batch, cursors: jax.Array, only_tentative: bool = False) -> Batch:
    """After the verifier: the batch with its tentative spans cut to the rows before the cursor, and made final."""
    first, count, start, stored = jnp.asarray(batch.spans).T
    slot, others = jnp.maximum(stored, ~stored), 0 if only_tentative else count
    count = jnp.where(stored < 0, jnp.clip(cursors[slot] - start, 0, count), others)
    return batch.replace(spans=jnp.stack([first, count, start, slot], axis=1))
