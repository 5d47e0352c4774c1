"""The ops of hyper-connections, whose residual is M parallel streams. A row holds its streams one after another."""

import functools

import jax
import jax.numpy as jnp

from jinfer.ops.batch import BatchRows
from jinfer.ops.dispatch import op
from jinfer.ops.matrix import RMSNorm


@op
def dot_streams(a: jax.Array, b: jax.Array, streams: int, rows: BatchRows) -> jax.Array:
    """Returns the dot products of a [T, M * D] and b [T or 1, K, M * D] within each stream, as [T, K, M]."""
    return (a[:, None] * b).reshape(len(a), b.shape[1], streams, -1).sum(axis=-1)


def rms_norm_streams(x: jax.Array, norm: RMSNorm, streams: int, rows: BatchRows) -> jax.Array:
    """Normalises each stream of x [T, M * D] by itself, with its part of the weight."""
    if norm.weight is None:
        return x
    mean_squares = dot_streams(x, x[:, None], streams, rows).mT * (streams / x.shape[1])
    factors = jax.lax.rsqrt(mean_squares + norm.epsilon)
    return (x.reshape(len(x), streams, -1) * factors).reshape(x.shape) * norm.weight


@op
def open_streams(
    x: jax.Array, norm: RMSNorm, inject: jax.Array | None, streams: int, rows: BatchRows
) -> tuple[jax.Array, jax.Array | None]:
    """Returns y = rms_norm_streams(x), and with `inject` [M, M * D] also the shares 2 sigmoid(inject y / M)."""
    y = rms_norm_streams(x, norm, streams, rows)
    if inject is None:
        return y, None
    return y, 2 * jax.nn.sigmoid(_mean(dot_streams(y, inject[None], streams, rows), axis=2))


@op
def scaled_silu(x: jax.Array, scale: float, rows: BatchRows) -> jax.Array:
    """Computes silu(scale * x), where x is [T, R]."""
    return jax.nn.silu(scale * x)


@op
def blend_streams(y: jax.Array, gates: jax.Array, streams: int, rows: BatchRows) -> jax.Array:
    """Averages sigmoid(gates) * y over the streams, from [T, M * D] to [T, D]."""
    return _mean((jax.nn.sigmoid(gates) * y).reshape(len(y), streams, -1), axis=1)


@op
def add_to_streams(x: jax.Array, shares: jax.Array, result: jax.Array, rows: BatchRows) -> jax.Array:
    """Adds shares[m] * result to stream m of x [T, M * D], where shares is [T, M] and result is [T, D]."""
    return x + (shares[:, :, None] * result[:, None]).reshape(x.shape)


def _mean(x: jax.Array, axis: int) -> jax.Array:
    """Averages the streams in their order, which XLA's own sum need not keep."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis)) / x.shape[axis]
