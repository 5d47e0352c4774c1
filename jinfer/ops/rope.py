"""Rotary position embedding."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.batch import Batch


class Rope(struct.PyTreeNode):
    frequencies: jax.Array  # float32 [pairs], in radians a position
    axes: jax.Array  # int32 [pairs]: which of a token's coordinates turns each pair
    magnitude: float = struct.field(pytree_node=False)
    interleaved: bool = struct.field(pytree_node=False)  # a pair is (2i, 2i + 1), rather than (i, i + pairs)


class Rotation(struct.PyTreeNode):
    """The angles of a batch, which all layers share."""

    table: jax.Array  # float32 [T, 2, pairs]: cosines, then sines
    interleaved: bool = struct.field(pytree_node=False)


def rotation_of(rope: Rope, batch: Batch) -> Rotation:
    if batch.rows.backend.native:
        out = jax.ShapeDtypeStruct((len(batch.tokens), 2, len(rope.frequencies)), jnp.float32)
        inputs = [batch.rows.count, batch.coordinates, rope.axes, rope.frequencies]
        (table,) = batch.rows.backend.kernel("rotation")(
            inputs, [out], integers=[len(rope.axes)], reals=[rope.magnitude]
        )
    else:
        angles = jnp.asarray(batch.coordinates, jnp.float32)[:, rope.axes] * rope.frequencies
        table = rope.magnitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
    return Rotation(table, rope.interleaved)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """x [T, heads, head size]. Dimensions past the pairs stay as they are."""
    cos, sin, pairs = rotation.table[:, None, 0], rotation.table[:, None, 1], rotation.table.shape[-1]
    if rotation.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    return x.at[..., first].set(a * cos - b * sin).at[..., second].set(a * sin + b * cos)
