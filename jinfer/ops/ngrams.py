"""Embeddings of hashed n-grams: their rows of a table that stays in its file, and their way into the streams."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.ops.batch import Batch
from jinfer.ops.hyper_connections import dot_streams, normalise_streams
from jinfer.ops.matrix import RMSNorm, WeightMatrix
from jinfer.ops.windows import earlier, slide
from jinfer.weights.decode import dequantize
from jinfer.weights.mapping import MappedRows

FP8 = "F8_E4M3"  # which only a table may have


@dataclass(frozen=True)
class Hashes:
    """Each order of n-gram, from 2 on, has an equal share of the heads."""

    multipliers: tuple[int, ...]  # of the token, and of each before it
    moduli: tuple[int, ...]  # for each head: how many rows of the table it has
    offsets: tuple[int, ...]  # and the first of them
    boundary: int  # this token stands for all that lies before it, and before the start

    def rows_of(self, grams: np.ndarray) -> np.ndarray:
        """grams [T, order], newest first -> [T, heads]. It is on the host because JAX's integers have 32 bits."""
        multipliers, moduli, offsets = (np.array(x, np.uint64) for x in (self.multipliers, self.moduli, self.offsets))
        hashes = np.bitwise_xor.accumulate(grams.astype(np.uint64) * multipliers, axis=1)[:, 1:]
        return np.asarray(np.repeat(hashes, len(moduli) // hashes.shape[1], axis=1) % moduli + offsets, np.int64)


class HostTable(struct.PyTreeNode):
    """A table that a program reads by calling back to the host. The native kernels read a mapped matrix instead."""

    rows: MappedRows = struct.field(pytree_node=False)
    scale: float = struct.field(pytree_node=False, default=1.0)


class Convolution(struct.PyTreeNode):
    norms: tuple[RMSNorm, RMSNorm, RMSNorm]  # of the keys, of the queries, and of what is convolved
    weight: jax.Array  # [taps, M * D]


def embed_ngrams(
    table: WeightMatrix | HostTable, hashes: Hashes, last: jax.Array, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """Each token's rows, [T, heads * columns], and the window of `last` tokens [slots, order - 1] after the batch."""
    count, order, heads = len(batch.tokens), len(hashes.multipliers), len(hashes.moduli)
    if isinstance(table, WeightMatrix):
        multipliers = np.array(hashes.multipliers, np.uint64).view(np.uint32)
        constants = [multipliers, np.array(hashes.moduli, np.int32), np.array(hashes.offsets, np.int32)]
        last, found = batch.rows.backend.kernel("look_up_ngrams")(
            [last, batch.spans, batch.tokens, table.data, *constants],
            [jax.ShapeDtypeStruct((count, heads * table.shape[1]), jnp.float32)],
            integers=[*table.layout(), order, heads, hashes.boundary],
            updated=1,
        )
        return found, last

    before = jnp.stack([earlier(last, batch.tokens, back, hashes.boundary, batch) for back in range(1, order)], axis=1)
    before = jnp.where(jnp.cumsum(before == hashes.boundary, axis=1) > 0, hashes.boundary, before)
    grams, format = jnp.column_stack([batch.tokens, before]), table.rows.format
    data = jax.pure_callback(
        functools.partial(_read, table.rows, hashes),
        jax.ShapeDtypeStruct((count, heads * table.rows.row_bytes), jnp.uint8),
        grams,
        batch.places()[:, 1] >= 0,
        vmap_method="sequential",
    )
    found = data.view(jnp.float8_e4m3fn).astype(jnp.float32) if format.name == FP8 else dequantize(format, data)
    return table.scale * found, slide(last, batch.tokens, batch)


def _read(rows: MappedRows, hashes: Hashes, grams: jax.Array, is_real: jax.Array) -> np.ndarray:
    real, data = np.asarray(is_real), np.zeros((len(grams), len(hashes.moduli), rows.row_bytes), np.uint8)
    data[real] = rows.read(hashes.rows_of(np.asarray(grams)[real]))
    return data.reshape(len(data), -1)


def add_ngrams(
    x: jax.Array, keys: jax.Array, value: jax.Array, convolution: Convolution, window: jax.Array, batch: Batch
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x and keys [T, M * D], value [T, D] -> x + w + silu(convolution(n)), the window after the batch, and n.

    Stream m of w is the value, gated by how well that stream of x matches its key, and n is w normalised.
    The convolution's taps lie evenly apart, and the first is at the start of the `window` [slots, reach, M * D].
    """
    (taps, _), reach, width = convolution.weight.shape, window.shape[1], value.shape[1]
    streams, (key_norm, query_norm, last_norm) = x.shape[1] // width, convolution.norms
    if batch.rows.backend.native:
        x, window, normalised = batch.rows.backend.kernel("add_ngrams")(
            [x, window, batch.spans, keys, value, *(norm.weight for norm in convolution.norms), convolution.weight],
            [jax.ShapeDtypeStruct(x.shape, jnp.float32)],
            integers=[streams, width, taps, reach],
            reals=[norm.epsilon for norm in convolution.norms],
            updated=2,
        )
        return x, window, normalised

    normalise = functools.partial(normalise_streams, streams=streams, backend=batch.rows.backend)
    queries = normalise(x, query_norm)[:, None]
    match = dot_streams(normalise(keys, key_norm), queries, streams, batch.rows.backend).mT * width**-0.5
    gated = (jax.nn.sigmoid(jnp.sign(match) * jnp.sqrt(jnp.maximum(abs(match), 1e-6))) * value[:, None]).reshape(
        x.shape
    )
    normalised, backs = normalise(gated, last_norm), range(reach, -1, -reach // (taps - 1))
    convolved = sum(convolution.weight[i] * earlier(window, normalised, back, 0, batch) for i, back in enumerate(backs))
    return x + gated + jax.nn.silu(convolved), slide(window, normalised, batch), normalised
