"""Embeddings of hashed n-grams, from a table that stays in its file, and their addition to the residual streams."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.ops.batch import Batch
from jinfer.ops.dispatch import op
from jinfer.ops.hyper_connections import dot_streams, rms_norm_streams
from jinfer.ops.matrix import RMSNorm, WeightMatrix
from jinfer.ops.windows import earlier, slide
from jinfer.weights.decode import dequantize
from jinfer.weights.mapping import MappedRows

FP8 = "F8_E4M3"  # which only a table may have


@dataclass(frozen=True)
class Hashes:
    """The hash functions from n-grams to rows. Each order of n-gram, from 2 on, has an equal share of the heads."""

    multipliers: tuple[int, ...]  # of the token, and of each before it
    moduli: tuple[int, ...]  # for each head: how many rows of the table it has
    offsets: tuple[int, ...]  # and the first of them
    boundary: int  # this token replaces all that lies before it, and before the start

    def rows_of(self, grams: np.ndarray) -> np.ndarray:
        """Hashes grams [T, order], newest first, to rows [T, heads]. It runs on the host, for 64-bit integers."""
        products = grams.astype(np.uint64) * np.array(self.multipliers, np.uint64)
        by_order = np.bitwise_xor.accumulate(products, axis=1)[:, 1:]
        by_head = np.repeat(by_order, len(self.moduli) // by_order.shape[1], axis=1)
        return np.asarray(by_head % np.array(self.moduli, np.uint64) + np.array(self.offsets, np.uint64), np.int64)


class HostTable(struct.PyTreeNode):
    """A table that a program reads by calling back to the host. A back end that maps weights has a matrix instead."""

    rows: MappedRows = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)


class Convolution(struct.PyTreeNode):
    norms: tuple[RMSNorm, RMSNorm, RMSNorm]  # of the keys, of the queries, and of what is convolved
    weight: jax.Array  # [taps, M * D]


@op
def embed_ngrams(
    table: WeightMatrix | HostTable, hashes: Hashes, last: jax.Array, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's rows [T, heads * columns], and the updated window of `last` tokens [slots, order - 1]."""
    assert isinstance(table, HostTable)
    order = len(hashes.multipliers)
    before = jnp.stack([earlier(last, batch.tokens, back, hashes.boundary, batch) for back in range(1, order)], axis=1)
    before = jnp.where(jnp.cumsum(before == hashes.boundary, axis=1) > 0, hashes.boundary, before)
    _, positions = batch.locate_rows()
    data = jax.pure_callback(
        functools.partial(_read, table.rows, hashes),
        jax.ShapeDtypeStruct((len(batch.tokens), len(hashes.moduli) * table.rows.row_bytes), jnp.uint8),
        jnp.column_stack([batch.tokens, before]),
        positions >= 0,
        vmap_method="sequential",
    )
    format = table.rows.format
    found = data.view(jnp.float8_e4m3fn).astype(jnp.float32) if format.name == FP8 else dequantize(format, data)
    return table.scale * found, slide(last, batch.tokens, batch)


def _read(rows: MappedRows, hashes: Hashes, grams: jax.Array, is_real: jax.Array) -> np.ndarray:
    real = np.asarray(is_real)
    data = np.zeros((len(grams), len(hashes.moduli), rows.row_bytes), np.uint8)
    data[real] = rows.read(hashes.rows_of(np.asarray(grams)[real]))
    return data.reshape(len(data), -1)


@op
def add_ngrams(
    x: jax.Array, keys: jax.Array, value: jax.Array, convolution: Convolution, window: jax.Array, batch: Batch
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns x + w + silu(convolution(n)), the updated window, and n. x and keys are [T, M * D], and value is [T, D].

    Stream m of w is the value, gated by how well that stream of x matches its key, and n is w normalised.
    The convolution's taps lie evenly apart, and the first is at the start of the `window` [slots, reach, M * D].
    """
    width = value.shape[1]
    streams = x.shape[1] // width
    key_norm, query_norm, last_norm = convolution.norms
    rms_norm = functools.partial(rms_norm_streams, streams=streams, rows=batch.rows)
    queries = rms_norm(x, query_norm)[:, None]
    match = dot_streams(rms_norm(keys, key_norm), queries, streams, batch.rows).mT * width**-0.5
    gates = jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(abs(match), 1e-6)))
    gated = (gates * value[:, None]).reshape(x.shape)
    normalised = rms_norm(gated, last_norm)
    reach = window.shape[1]
    distances = range(reach, -1, -reach // (len(convolution.weight) - 1))
    convolved = sum(
        convolution.weight[tap] * earlier(window, normalised, back, 0, batch) for tap, back in enumerate(distances)
    )
    return x + gated + jax.nn.silu(convolved), slide(window, normalised, batch), normalised
