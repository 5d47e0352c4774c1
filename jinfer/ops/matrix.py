"""Weights as the operations take them."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.weights.formats import Format


class Matrix(struct.PyTreeNode):
    """A matrix of shape [outputs, inputs] in the blocks of its file format.

    JAX uses mapped memory in place only from a 64-byte boundary, so `data` may start `offset` bytes early.
    """

    data: jax.Array  # uint8 [offset + bytes]
    format: Format = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)
    offset: int = struct.field(pytree_node=False, default=0)

    def blocks(self) -> jax.Array:
        """uint8 [outputs, bytes of a row]"""
        return self.data[self.offset :].reshape(self.shape[0], -1)

    def layout(self) -> tuple[int, ...]:
        """What a native kernel needs to read `data`."""
        return self.offset, self.format.id, *self.shape


class Dense(struct.PyTreeNode):
    weight: Matrix
    bias: jax.Array | None = None  # float32 [outputs]


class Norm(struct.PyTreeNode):
    """RMS normalisation over the last axis. Without a weight it changes nothing."""

    weight: jax.Array | None = None  # float32 [size]
    epsilon: float = struct.field(pytree_node=False, default=0.0)


NO_NORM = Norm()


def normalise(x: jax.Array, norm: Norm) -> jax.Array:
    if norm.weight is None:
        return x
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * norm.weight
