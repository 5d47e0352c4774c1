"""The running sequences' tokens on the device.

With them a batch is completed, and later trimmed to its accepted rows, without waiting for the host.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Batch

UNREAD = -1  # the placeholder for a token that the host has not yet read from the device


class DeviceTokenBuffer(NamedTuple):
    history: jax.Array  # int32 [slots, context]: the accepted tokens, then drafts
    cursors: jax.Array  # int32 [slots]: the position of the last accepted token, with which the next step starts
    ended: jax.Array  # bool [slots]: that token ends the reply, or is no token at all

    @classmethod
    def shapes(cls, slots: int, context: int) -> Any:
        like: Any = jax.ShapeDtypeStruct
        return cls(like((slots, context), jnp.int32), like((slots,), jnp.int32), like((slots,), bool))


def fill_unread(batch: Batch, buffer: DeviceTokenBuffer) -> Batch:
    """Fills in the chunks of UNREAD tokens, whose positions count from the cursor.

    A chunk whose reply has ended becomes tentative, so that it leaves the recurrent state as it is.
    """
    tokens = jnp.asarray(batch.tokens)
    slots = batch.state_slots
    is_unread = (batch.row_counts > 0) & (tokens[batch.first_rows] == UNREAD)
    shift = jnp.where(is_unread, buffer.cursors[slots], 0)
    span, position = batch.locate_rows()
    batch = batch.replace(
        tokens=jnp.where(tokens == UNREAD, buffer.history[slots[span], position + shift[span]], tokens),
        coordinates=batch.coordinates + shift[span, None],
    )
    has_ended = is_unread & buffer.ended[slots]
    return batch.with_spans(start_positions=batch.start_positions + shift, is_tentative=batch.is_tentative | has_ended)


def trim_to_accepted(batch: Batch, cursors: jax.Array, only_tentative: bool = False) -> Batch:
    """Trims the tentative spans to the rows before the cursor, which the verifier has accepted, and makes them final.

    With `only_tentative`, the other spans become empty.
    """
    accepted = jnp.clip(cursors[batch.state_slots] - batch.start_positions, 0, batch.row_counts)
    others = 0 if only_tentative else batch.row_counts
    return batch.with_spans(row_counts=jnp.where(batch.is_tentative, accepted, others), is_tentative=False)
