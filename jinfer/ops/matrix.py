"""Weights as the operations take them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.backends.pallas.catalogue import matmul
from jinfer.ops.backend import Backend
from jinfer.ops.collectives import Collective
from jinfer.weights.formats import Format


class WeightMatrix(struct.PyTreeNode):
    """A matrix of shape [outputs, inputs] in the blocks of its file format.

    JAX uses mapped memory in place only from a 64-byte boundary, so `data` may start `offset` bytes early.
    For the Pallas kernels it is `tiled` instead.
    In a tensor split it is one device's part, and may have to `join` the others.
    Its `scales` multiply the decoded weights: there is one for all, or one for each expert. Only NVFP4 has any.
    """

    data: jax.Array  # uint8 [offset + bytes], or [tiles, bytes]
    format: Format = struct.field(pytree_node=False)
    shape: tuple[int, int] = struct.field(pytree_node=False)
    offset: int = struct.field(pytree_node=False, default=0)
    collective: Collective | None = struct.field(pytree_node=False, default=None)
    scales: tuple[float, ...] = struct.field(pytree_node=False, default=())

    @property
    def tiled(self) -> bool:
        return self.data.ndim == 2

    def blocks(self) -> jax.Array:
        """uint8 [outputs, bytes of a row]"""
        return self.data[self.offset :].reshape(self.shape[0], -1)

    def scaled(self, values: jax.Array, rows: jax.Array) -> jax.Array:
        """Applies the `scales` to the decoded values [R, inputs] of these rows [R]."""
        if not self.scales:
            return values
        return values * jnp.asarray(self.scales, jnp.float32)[rows // (self.shape[0] // len(self.scales)), None]

    def layout(self) -> tuple[int, ...]:
        """What a native kernel needs to read `data`."""
        return self.offset, self.format.id, *self.shape


def place_matrix(
    data: np.ndarray, format: Format, shape: tuple[int, int], backend: Backend, offset: int = 0, device: Any = None
) -> WeightMatrix:
    """Puts a file's bytes where, and how, the backend reads them."""
    if backend.runs(matmul(format)):
        from jinfer.backends.pallas.upload import upload

        return WeightMatrix(upload(data[offset:].reshape(shape[0], -1), format.name, shape[1], device), format, shape)
    return WeightMatrix(jax.device_put(data, device), format, shape, offset)


def stored_shape(format: Format, shape: tuple[int, int], backend: Backend, offset: int = 0) -> tuple[int, ...]:
    """Of the `data` that `place_matrix` gives."""
    if backend.runs(matmul(format)):
        from pallas_kernels.tiling import tiled_shape

        return tiled_shape(format.name, *shape)
    return (offset + shape[0] * format.size(shape[1]),)


class Linear(struct.PyTreeNode):
    weight: WeightMatrix
    bias: jax.Array | None = None  # float32 [outputs]


class ExpertWeights(struct.PyTreeNode):
    """One matrix for each expert: `weights` is cut evenly among them, and each has `rows` rows from `first_row` on."""

    weights: WeightMatrix
    rows: int = struct.field(pytree_node=False)
    first_row: int = struct.field(pytree_node=False, default=0)


class RMSNorm(struct.PyTreeNode):
    """RMS normalisation over the last axis. Without a weight it changes nothing."""

    weight: jax.Array | None = None  # float32 [size]
    epsilon: float = struct.field(pytree_node=False, default=0.0)


NO_NORM = RMSNorm()


def normalise(x: jax.Array, norm: RMSNorm) -> jax.Array:
    if norm.weight is None:
        return x
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * norm.weight
