"""The ops of the vision encoder, whose rows are patches. They come by the thousand, and all attend to each other.

On x86 the CPU kernels multiply by F16 and BF16 matrices in 16-bit integers, which round about as finely as F16.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.batch import BatchRows
from jinfer.ops.dispatch import op
from jinfer.ops.linear import add_projection, project
from jinfer.ops.matrix import NO_NORM, Linear
from jinfer.ops.rope import Rotation, rotate
from jinfer.ops.softmax import OnlineSoftmax

# The memory plan counts with these, and with `padded_size`.
BAND_ROWS = 264  # that the CPU kernels multiply at a time, so that their inputs stay in the cache
BLOCK_ROWS = 1024  # the queries and the keys whose scores the reference holds at a time


class LayerNorm(struct.PyTreeNode):
    """Layer normalisation. A row that is longer than the weight is normalised in parts of that length."""

    weight: jax.Array
    bias: jax.Array
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = x.reshape(len(x), -1, len(self.weight))
        parts -= parts.mean(axis=-1, keepdims=True)
        parts *= jax.lax.rsqrt(jnp.mean(parts * parts, axis=-1, keepdims=True) + self.epsilon)
        return (parts * self.weight + self.bias).reshape(x.shape)


class Gelu(struct.PyTreeNode):
    exact: bool = struct.field(pytree_node=False, default=False)  # rather than the approximation with tanh

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate=not self.exact)


Prologue = LayerNorm | Gelu | None


@op
def vision_linear(
    x: jax.Array, prologue: Prologue, layers: Sequence[Linear], rows: BatchRows, residual: jax.Array | None = None
) -> Sequence[jax.Array]:
    """Computes layer(prologue(x)) for each of up to four layers, where x is [N, K]. One layer may add a `residual`."""
    if prologue is not None:
        x = prologue(x)
    if residual is None:
        return project(x, NO_NORM, layers, rows)
    return [add_projection(residual, x, layers[0], rows)]


@op
def vision_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, heads: int, angles: jax.Array | None, rows: BatchRows
) -> jax.Array:
    """Computes softmax(q k' / sqrt(d)) v over all the real rows, where q, k and v are [N, heads * d].

    `angles` [N, 2, d / 2] are the cosines and sines that rotate q and k. Pair i is dimensions i and i + d / 2.
    """
    size = q.shape[1] // heads
    q, k, v = (x.reshape(len(x), heads, size) for x in (q, k, v))
    if angles is not None:
        rotation = Rotation(angles, interleaved=False)
        q = rotate(q, rotation)
        k = rotate(k, rotation)
    return _attend_in_blocks(q * size**-0.5, k, v, rows.count).reshape(len(q), -1)


def padded_size(size: int) -> int:
    """Returns the size to which a GPU pads a head."""
    return max(64, 1 << (size - 1).bit_length())


def _attend_in_blocks(q: jax.Array, k: jax.Array, v: jax.Array, count: Any) -> jax.Array:
    """Attends over the blocks that hold real rows. The last block may overlap the one before it."""
    length = len(q)
    block = min(length, BLOCK_ROWS)
    blocks = -(-count // block)

    def attend(index: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.minimum(index * block, length - block)
        queries = jax.lax.dynamic_slice_in_dim(q, first, block).swapaxes(0, 1)

        def add_keys(index: jax.Array, softmax: OnlineSoftmax) -> OnlineSoftmax:
            start = jnp.minimum(index * block, length - block)
            keys = jax.lax.dynamic_slice_in_dim(k, start, block)
            values = jax.lax.dynamic_slice_in_dim(v, start, block)
            key_rows = start + jnp.arange(block)
            seen = (key_rows >= index * block) & (key_rows < count)
            scores = jnp.where(seen, jnp.einsum("hqd,khd->hqk", queries, keys, precision="highest"), -jnp.inf)
            return softmax.add(scores, jnp.where(seen[:, None, None], values, 0), "hqk,khd->hqd")

        softmax = jax.lax.fori_loop(0, blocks, add_keys, OnlineSoftmax.start(queries))
        return jax.lax.dynamic_update_slice_in_dim(out, softmax.result().swapaxes(0, 1), first, axis=0)

    return jax.lax.fori_loop(0, blocks, attend, jnp.zeros_like(q))
