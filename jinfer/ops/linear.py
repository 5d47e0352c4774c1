"""Products with weight matrices, fused with what comes before and after them.

The kernels round the input of a quantized matrix to 8 bits, in groups of 32. A GPU's prefill rounds that of an F16 or
BF16 matrix to F16. The reference keeps every input in F32.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jinfer.ops.batch import BatchRows
from jinfer.ops.collectives import Collective, gather, total
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, normalise
from jinfer.weights.decode import dequantize

_DECODED_AT_ONCE = 1 << 20  # weights, in the reference


def project(x: jax.Array, norm: RMSNorm, layers: Sequence[Linear], rows: BatchRows) -> Sequence[jax.Array]:
    """x [T, D] -> layer(norm(x)) for each of up to four layers."""
    parts = [Linear(layer.weight) if layer.weight.collective == Collective.SUM else layer for layer in layers]
    ys = _native(x, norm, parts, rows) if _has_kernels(parts, rows) else map(_multiplier(x, norm, rows), parts)
    return list(map(_joined, ys, layers))


def project_gated(x: jax.Array, norm: RMSNorm, gate: Linear, up: Linear, rows: BatchRows) -> jax.Array:
    """x [T, D] -> silu(gate(norm(x))) * up(norm(x))."""
    if _has_kernels([gate, up], rows):
        return _native(x, norm, [gate, up], rows, gated=True)[0]
    multiply = _multiplier(x, norm, rows)
    return multiply(up, gate=multiply(gate))


def add_projection(residual: jax.Array, x: jax.Array, layer: Linear, rows: BatchRows) -> jax.Array:
    """residual [T, D], x [T, F] -> residual + layer(x)."""
    if layer.weight.collective:
        return residual + project(x, NO_NORM, [layer], rows)[0]
    if _has_kernels([layer], rows):
        return _native(x, NO_NORM, [layer], rows, residual=residual)[0]
    return _multiplier(x, NO_NORM, rows)(layer, residual=residual)


def _joined(y: jax.Array, layer: Linear) -> jax.Array:
    if layer.weight.collective == Collective.SUM:
        return total(y) if layer.bias is None else total(y) + layer.bias
    return gather(y) if layer.weight.collective == Collective.GATHER else y


def _multiplier(x: jax.Array, norm: RMSNorm, rows: BatchRows) -> Callable[..., jax.Array]:
    """Multiplies norm(x) by one layer at a time, with the Pallas kernels where its matrix is tiled for them."""
    if rows.backend.target:
        from jinfer.backends.pallas.products import dense_products

        products = dense_products(x, norm, rows)

    def multiply(layer: Linear, gate: jax.Array | None = None, residual: jax.Array | None = None) -> jax.Array:
        if layer.weight.tiled:
            return products.dense(layer, gate, residual)
        y = _reference(normalise(x, norm), layer)
        y = y if gate is None else jax.nn.silu(gate) * y
        return y if residual is None else residual + y

    return multiply


def _has_kernels(layers: Sequence[Linear], rows: BatchRows) -> bool:
    return rows.backend.has_kernels(*(layer.weight.format for layer in layers))


def _native(
    x: jax.Array,
    norm: RMSNorm,
    layers: Sequence[Linear],
    rows: BatchRows,
    gated: bool = False,
    residual: jax.Array | None = None,
) -> Sequence[jax.Array]:
    weights = [array for layer in layers for array in (layer.weight.data, layer.bias)]
    outputs = [jax.ShapeDtypeStruct((len(x), layer.weight.shape[0]), jnp.float32) for layer in layers]
    return rows.backend.kernel("linear")(
        [rows.count, x, norm.weight, residual, *weights],
        outputs[:1] if gated else outputs,
        integers=[len(layers), gated, *(number for layer in layers for number in layer.weight.layout())],
        reals=[norm.epsilon],
    )


def _reference(x: jax.Array, layer: Linear) -> jax.Array:
    """Decodes a band of rows at a time, so that the matrix stays quantized in memory."""
    outputs, inputs = layer.weight.shape
    band, blocks = min(outputs, max(1, _DECODED_AT_ONCE // inputs)), layer.weight.blocks()

    def add_band(index: jax.Array, y: jax.Array) -> jax.Array:
        start = jnp.minimum(index * band, outputs - band)
        weights = dequantize(layer.weight.format, jax.lax.dynamic_slice_in_dim(blocks, start, band))
        weights = layer.weight.scaled(weights, start + jnp.arange(band))
        return jax.lax.dynamic_update_slice_in_dim(y, jnp.dot(x, weights.T, precision="highest"), start, axis=1)

    # Any start would do, but XLA would make those of all layers at once if they did not depend on x.
    y = jax.lax.fori_loop(0, -(-outputs // band), add_band, jnp.broadcast_to(x[:, :1], (len(x), outputs)))
    return y if layer.bias is None else y + layer.bias
