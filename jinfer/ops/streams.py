"""What lies between the matmuls where the residual is M parallel streams. A row holds them one after another."""

import jax
import jax.numpy as jnp

from jinfer.ops.batch import Rows
from jinfer.ops.matrix import Norm, normalise


def normalise_streams(x: jax.Array, norm: Norm, streams: int) -> jax.Array:
    """x [T, M * D]: each stream by itself, with its share of the weight."""
    weight = None if norm.weight is None else norm.weight.reshape(streams, -1)
    return normalise(x.reshape(len(x), streams, -1), norm.replace(weight=weight)).reshape(x.shape)


def open_streams(
    x: jax.Array, norm: Norm, inject: jax.Array | None, streams: int, rows: Rows
) -> tuple[jax.Array, jax.Array | None]:
    """x [T, M * D] -> y = normalise_streams(x), and with `inject` [M, M * D] the shares 2 sigmoid(inject y / M)."""
    if rows.backend.native:
        y, *shares = rows.backend.kernel("open_streams")(
            [rows.count, x, norm.weight, inject],
            [_floats(*x.shape), *[_floats(len(x), streams)] * (inject is not None)],
            integers=[streams, x.shape[1] // streams],
            reals=[norm.epsilon],
        )
        return y, next(iter(shares), None)
    y = normalise_streams(x, norm, streams)
    return y, None if inject is None else 2 * jax.nn.sigmoid((y[:, None] * inject).sum(axis=-1) / streams)


def scaled_silu(x: jax.Array, scale: float, rows: Rows) -> jax.Array:
    """x [T, R] -> silu(scale * x)"""
    if rows.backend.native:
        kernel = rows.backend.kernel("scaled_silu")
        return kernel([rows.count, x], [_floats(*x.shape)], integers=[x.shape[1]], reals=[scale])[0]
    return jax.nn.silu(scale * x)


def blend_streams(y: jax.Array, gates: jax.Array, streams: int, rows: Rows) -> jax.Array:
    """y and gates [T, M * D] -> the mean over the streams of sigmoid(gates) * y, [T, D]"""
    width = y.shape[1] // streams
    if rows.backend.native:
        kernel = rows.backend.kernel("blend_streams")
        return kernel([rows.count, y, gates], [_floats(len(y), width)], integers=[streams, width])[0]
    return (jax.nn.sigmoid(gates) * y).reshape(len(y), streams, width).mean(axis=1)


def add_to_streams(x: jax.Array, shares: jax.Array, result: jax.Array, rows: Rows) -> jax.Array:
    """x [T, M * D], shares [T, M], result [T, D] -> stream m gains shares[m] * result."""
    if rows.backend.native:
        sizes = [shares.shape[1], result.shape[1]]
        return rows.backend.kernel("add_to_streams")([x, rows.count, shares, result], [], integers=sizes, updated=1)[0]
    return x + (shares[:, :, None] * result[:, None]).reshape(x.shape)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
