"""The operations of an image's encoder, whose rows are patches. They come by the thousand, and all see each other.

On x86 the native kernels multiply by F16 and BF16 matrices in 16-bit integers, which round about as finely as F16.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.backends.pallas.catalogue import Kernel, attention
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import add_projection, project
from jinfer.ops.matrix import NO_NORM, Linear
from jinfer.ops.rope import Rotation, rotate

BAND_ROWS = 264  # that the native kernels multiply at a time, so that their inputs stay in the cache
BLOCK_ROWS = 1024  # the queries and the keys whose scores the reference holds at a time


class LayerNorm(struct.PyTreeNode):
    """Of each run of a row that is as long as the weight."""

    weight: jax.Array
    bias: jax.Array
    epsilon: float = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        runs = x.reshape(len(x), -1, len(self.weight))
        runs -= runs.mean(axis=-1, keepdims=True)
        runs *= jax.lax.rsqrt(jnp.mean(runs * runs, axis=-1, keepdims=True) + self.epsilon)
        return (runs * self.weight + self.bias).reshape(x.shape)


class Gelu(struct.PyTreeNode):
    exact: bool = struct.field(pytree_node=False, default=False)  # rather than the form with tanh

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.gelu(x, approximate=not self.exact)


Prelude = LayerNorm | Gelu | None


def vision_linear(
    x: jax.Array, prelude: Prelude, layers: Sequence[Linear], rows: BatchRows, residual: jax.Array | None = None
) -> Sequence[jax.Array]:
    """x [N, K] -> layer(prelude(x)) for each of up to four layers; or, for one, `residual` plus that."""
    if not rows.backend.has_kernels(*(layer.weight.format for layer in layers)):
        x = x if prelude is None else prelude(x)
        return project(x, NO_NORM, layers, rows) if residual is None else [add_projection(residual, x, layers[0], rows)]
    norm = prelude if isinstance(prelude, LayerNorm) else None
    kind = 2 + prelude.exact if isinstance(prelude, Gelu) else int(norm is not None)  # Prelude in the native kernels
    shapes = [(min(len(x), BAND_ROWS), x.shape[1]), *((len(x), layer.weight.shape[0]) for layer in layers)]
    weights = [array for layer in layers for array in (layer.weight.data, layer.bias)]
    return rows.backend.kernel("transform_patches")(
        [*((norm.weight, norm.bias) if norm else (None, None)), rows.count, x, residual, *weights],
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        integers=[kind, len(layers), *(number for layer in layers for number in layer.weight.layout())],
        reals=[norm.epsilon if norm else 0],
    )[1:]


def vision_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, heads: int, angles: jax.Array | None, rows: BatchRows
) -> jax.Array:
    """q, k and v [N, heads * d] -> softmax(q k' / sqrt(d)) v over all the real rows.

    `angles` [N, 2, d / 2] are the cosines and sines by which q and k turn, pair i being dimensions i and i + d / 2.
    """
    size = q.shape[1] // heads
    if rows.backend.native:
        by_head = (2, heads, len(q) + -len(q) % 8, size + -size % 8)  # room for keys and values, in whole tiles
        outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (by_head, q.shape)]
        kernel = rows.backend.kernel("attend_patches")
        return kernel([rows.count, q, k, v, angles], outputs, integers=[heads, size])[1]
    q, k, v = (x.reshape(len(x), heads, size) for x in (q, k, v))
    if rows.backend.runs(attention_kernel(size).for_prefill):
        from jinfer.backends.pallas.patches import attend_padded

        return attend_padded([q, k, v], padded_size(size), angles, rows)
    if angles is not None:
        q, k = (rotate(x, Rotation(angles, interleaved=False)) for x in (q, k))
    return _in_blocks(q * size**-0.5, k, v, rows.count).reshape(len(q), -1)


def padded_size(size: int) -> int:
    """Of a head, for the Pallas kernel."""
    return max(64, 1 << (size - 1).bit_length())


def attention_kernel(size: int) -> Kernel:
    return attention(padded_size(size), 1, ("f16", "f16"))


def _in_blocks(q: jax.Array, k: jax.Array, v: jax.Array, count: Any) -> jax.Array:
    """A running softmax over the blocks that hold real rows. The last block may overlap the one before it."""
    length, block = len(q), min(len(q), BLOCK_ROWS)
    blocks = -(-count // block)

    def attend(index: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.minimum(index * block, length - block)
        queries = jax.lax.dynamic_slice_in_dim(q, first, block).swapaxes(0, 1)

        def add_keys(index: jax.Array, state: Any) -> Any:
            (top, mass, total), start = state, jnp.minimum(index * block, length - block)
            keys, values = (jax.lax.dynamic_slice_in_dim(x, start, block) for x in (k, v))
            seen = (start + jnp.arange(block) >= index * block) & (start + jnp.arange(block) < count)
            scores = jnp.where(seen, jnp.einsum("hqd,khd->hqk", queries, keys, precision="highest"), -jnp.inf)
            new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            added = jnp.einsum("hqk,khd->hqd", weights, jnp.where(seen[:, None, None], values, 0), precision="highest")
            return new_top, mass * decay + weights.sum(axis=-1, keepdims=True), total * decay + added

        zeros = jnp.zeros_like(queries[..., :1])
        _, mass, total = jax.lax.fori_loop(0, blocks, add_keys, (zeros - 1e30, zeros, jnp.zeros_like(queries)))
        return jax.lax.dynamic_update_slice_in_dim(out, (total / mass).swapaxes(0, 1), first, axis=0)

    return jax.lax.fori_loop(0, blocks, attend, jnp.zeros_like(q))
