"""What lies between the matmuls where the residual is M parallel streams. A row holds them one after another."""

import functools

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.catalogue import STREAMS
from jinfer.ops.backend import Backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.matrix import RMSNorm


def dot_streams(a: jax.Array, b: jax.Array, streams: int, backend: Backend) -> jax.Array:
    """a [T, M * D], b [T or 1, K, M * D] -> their dot products within each stream, [T, K, M]"""
    if backend.runs(STREAMS):
        from pallas_kernels.hyper_connections import dot_in_streams

        return dot_in_streams(a, b, streams, backend.target)
    return (a[:, None] * b).reshape(len(a), b.shape[1], streams, -1).sum(axis=-1)


def normalise_streams(x: jax.Array, norm: RMSNorm, streams: int, backend: Backend) -> jax.Array:
    """x [T, M * D]: each stream by itself, with its share of the weight."""
    if norm.weight is None:
        return x
    factors = jax.lax.rsqrt(dot_streams(x, x[:, None], streams, backend).mT * (streams / x.shape[1]) + norm.epsilon)
    return (x.reshape(len(x), streams, -1) * factors).reshape(x.shape) * norm.weight


def open_streams(
    x: jax.Array, norm: RMSNorm, inject: jax.Array | None, streams: int, rows: BatchRows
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
    y = normalise_streams(x, norm, streams, rows.backend)
    if inject is None:
        return y, None
    return y, 2 * jax.nn.sigmoid(_mean(dot_streams(y, inject[None], streams, rows.backend), 2))


def scaled_silu(x: jax.Array, scale: float, rows: BatchRows) -> jax.Array:
    """x [T, R] -> silu(scale * x)"""
    if rows.backend.native:
        kernel = rows.backend.kernel("scaled_silu")
        return kernel([rows.count, x], [_floats(*x.shape)], integers=[x.shape[1]], reals=[scale])[0]
    return jax.nn.silu(scale * x)


def blend_streams(y: jax.Array, gates: jax.Array, streams: int, rows: BatchRows) -> jax.Array:
    """y and gates [T, M * D] -> the mean over the streams of sigmoid(gates) * y, [T, D]"""
    width = y.shape[1] // streams
    if rows.backend.native:
        kernel = rows.backend.kernel("blend_streams")
        return kernel([rows.count, y, gates], [_floats(len(y), width)], integers=[streams, width])[0]
    return _mean((jax.nn.sigmoid(gates) * y).reshape(len(y), streams, width), 1)


def add_to_streams(x: jax.Array, shares: jax.Array, result: jax.Array, rows: BatchRows) -> jax.Array:
    """x [T, M * D], shares [T, M], result [T, D] -> stream m gains shares[m] * result."""
    if rows.backend.native:
        sizes = [shares.shape[1], result.shape[1]]
        return rows.backend.kernel("add_to_streams")([x, rows.count, shares, result], [], integers=sizes, updated=1)[0]
    return x + (shares[:, :, None] * result[:, None]).reshape(x.shape)


def _mean(x: jax.Array, axis: int) -> jax.Array:
    """Over the streams, in their order, which XLA's own sum need not keep."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis)) / x.shape[axis]


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
