"""Rotary position embedding."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.batch import Batch
from jinfer.ops.dispatch import op


class Rope(struct.PyTreeNode):
    frequencies: jax.Array  # float32 [pairs], in radians a position
    axes: jax.Array  # int32 [pairs]: which of a token's coordinates rotates each pair
    magnitude: float = struct.field(pytree_node=False)
    interleaved: bool = struct.field(pytree_node=False)  # a pair is (2i, 2i + 1), rather than (i, i + pairs)


class Rotation(struct.PyTreeNode):
    """The angles of a batch, which all layers share."""

    table: jax.Array  # float32 [T, 2, pairs]: cosines, then sines
    interleaved: bool = struct.field(pytree_node=False)


@op
def rotation_of(rope: Rope, batch: Batch) -> Rotation:
    """Computes the cosines and sines for each row's coordinates."""
    angles = jnp.asarray(batch.coordinates, jnp.float32)[:, rope.axes] * rope.frequencies
    return Rotation(rope.magnitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1), rope.interleaved)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Applies RoPE to x [T, heads, head size]. Dimensions past the pairs stay as they are."""
    cos = rotation.table[:, None, 0]
    sin = rotation.table[:, None, 1]
    pairs = rotation.table.shape[-1]
    if rotation.interleaved:
        first = slice(0, 2 * pairs, 2)
        second = slice(1, 2 * pairs, 2)
    else:
        first = slice(0, pairs)
        second = slice(pairs, 2 * pairs)
    a = x[..., first]
    b = x[..., second]
    return x.at[..., first].set(a * cos - b * sin).at[..., second].set(a * sin + b * cos)
