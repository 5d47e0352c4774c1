"""Linear layers, fused with the norm before them and the gating or residual after them.

The kernels round the input of a quantized matrix to 8 bits, in groups of 32. A GPU's prefill rounds that of an F16 or
BF16 matrix to F16. The reference keeps every input in F32.

An op that is told its `next_layer` may return its result already rounded for that layer, in a form of the back end's
own. Such a result is good only as the input of that layer, without a norm.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jinfer.ops.batch import BatchRows
from jinfer.ops.collectives import Collective, all_gather, all_reduce
from jinfer.ops.dispatch import op
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, rms_norm
from jinfer.weights.decode import dequantize

_DECODED_AT_ONCE = 1 << 20  # weights, in the reference


def project(x: jax.Array, norm: RMSNorm, layers: Sequence[Linear], rows: BatchRows) -> Sequence[jax.Array]:
    """Computes layer(norm(x)) for each of up to four layers, where x is [T, D]."""
    # A bias is added once, after the all-reduce.
    shards = [Linear(layer.weight) if layer.weight.collective == Collective.SUM else layer for layer in layers]
    outputs = linear(x, norm, shards, rows, gated=False, residual=None)
    return list(map(_join_shards, outputs, layers))


def project_gated(
    x: jax.Array, norm: RMSNorm, gate: Linear, up: Linear, rows: BatchRows, next_layer: Linear | None = None
) -> jax.Array:
    """Computes silu(gate(norm(x))) * up(norm(x)), where x is [T, D]."""
    return linear(x, norm, [gate, up], rows, gated=True, residual=None, next_layer=next_layer)[0]


def add_projection(residual: jax.Array, x: jax.Array, layer: Linear, rows: BatchRows) -> jax.Array:
    """Computes residual + layer(x), where residual is [T, D] and x is [T, F]."""
    if layer.weight.collective:
        return residual + project(x, NO_NORM, [layer], rows)[0]
    return linear(x, NO_NORM, [layer], rows, gated=False, residual=residual)[0]


@op
def linear(
    x: jax.Array,
    norm: RMSNorm,
    layers: Sequence[Linear],
    rows: BatchRows,
    gated: bool,
    residual: jax.Array | None,
    next_layer: Linear | None = None,
) -> Sequence[jax.Array]:
    """Computes any of the three functions above on this device's shards."""
    return layer_by_layer(lambda *arguments: multiply(x, norm, *arguments), layers, gated, residual)


def layer_by_layer(
    apply: Callable[[Linear, jax.Array | None, jax.Array | None], jax.Array],
    layers: Sequence[Linear],
    gated: bool,
    residual: jax.Array | None,
) -> list[jax.Array]:
    """Computes `linear` with a function that takes one layer, a gate and a residual."""
    if gated:
        gate, up = layers
        return [apply(up, apply(gate, None, None), None)]
    return [apply(layer, None, residual) for layer in layers]


def multiply(
    x: jax.Array, norm: RMSNorm, layer: Linear, gate: jax.Array | None, residual: jax.Array | None
) -> jax.Array:
    """Computes residual + silu(gate) * layer(norm(x)) in plain JAX.

    It dequantizes a band of rows at a time, so that the matrix stays quantized in memory.
    """
    x = rms_norm(x, norm)
    outputs, inputs = layer.weight.shape
    band = min(outputs, max(1, _DECODED_AT_ONCE // inputs))
    blocks = layer.weight.blocks()

    def add_band(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * band, outputs - band)
        weights = dequantize(layer.weight.format, jax.lax.dynamic_slice_in_dim(blocks, start, band))
        weights = layer.weight.scaled(weights, start + jnp.arange(band))
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.dot(x, weights.T, precision="highest"), start, axis=1)

    # Any initial value would do, but XLA would allocate those of all layers at once if they did not depend on x.
    y: jax.Array = jax.lax.fori_loop(0, -(-outputs // band), add_band, jnp.broadcast_to(x[:, :1], (len(x), outputs)))
    if layer.bias is not None:
        y = y + layer.bias
    if gate is not None:
        y = jax.nn.silu(gate) * y
    return y if residual is None else residual + y


def _join_shards(y: jax.Array, layer: Linear) -> jax.Array:
    if layer.weight.collective == Collective.GATHER:
        return all_gather(y)
    if layer.weight.collective == Collective.SUM:
        y = all_reduce(y)
        return y if layer.bias is None else y + layer.bias
    return y
