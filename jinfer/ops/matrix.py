"""Weights as the ops take them."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.collectives import Collective
from jinfer.weights.formats import Format


class WeightMatrix(struct.PyTreeNode):
    """A matrix of shape [outputs, inputs], still quantized. `Backend.place` makes one.

    Its `data` holds the file's blocks, unless the back end has a layout of its own, such as the GPU's tiles.
    JAX uses mapped memory in place only from a 64-byte boundary, so `data` may start `offset` bytes early.
    With tensor parallelism it is one device's shard, and a `collective` may have to complete its products.
    Its `scales` multiply the dequantized weights: there is one for all, or one for each expert. Only NVFP4 has any.
    """

    data: jax.Array  # uint8 [offset + bytes], or [tiles, bytes]
    format: Format = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)
    offset: int = struct.field(pytree_node=False, default=0)
    collective: Collective | None = struct.field(pytree_node=False, default=None)
    scales: tuple[float, ...] = struct.field(pytree_node=False, default=())

    def blocks(self) -> jax.Array:
        """Returns the file's blocks as uint8 [outputs, bytes of a row]."""
        return self.data[self.offset :].reshape(self.shape[0], -1)

    def scaled(self, values: jax.Array, rows: jax.Array) -> jax.Array:
        """Applies the `scales` to the dequantized values [R, inputs] of these rows [R]."""
        if not self.scales:
            return values
        rows_per_scale = self.shape[0] // len(self.scales)
        return values * jnp.asarray(self.scales, jnp.float32)[rows // rows_per_scale, None]


class Linear(struct.PyTreeNode):
    weight: WeightMatrix
    bias: jax.Array | None = None  # float32 [outputs]


class ExpertWeights(struct.PyTreeNode):
    """One matrix for each expert. Each has an equal part of `weights`, and `rows` rows of that from `first_row` on."""

    weights: WeightMatrix
    rows: int = struct.field(pytree_node=False)
    first_row: int = struct.field(pytree_node=False, default=0)


class RMSNorm(struct.PyTreeNode):
    """RMS normalisation over the last axis. Without a weight it changes nothing."""

    weight: jax.Array | None = None  # float32 [size]
    epsilon: float = struct.field(pytree_node=False, default=0.0)


NO_NORM = RMSNorm()
QKNorms = tuple[RMSNorm, RMSNorm]  # for each head of the queries, and of the keys


def rms_norm(x: jax.Array, norm: RMSNorm) -> jax.Array:
    if norm.weight is None:
        return x
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * norm.weight
