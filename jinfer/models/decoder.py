"""A model is an embedding, a list of layers and a head."""

from collections.abc import Callable

import jax
from flax import struct

from jinfer.models.config import Config
from jinfer.models.layers import Head, Layer, attention, feed_forward
from jinfer.models.source import Source
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch
from jinfer.ops.embed import embed
from jinfer.ops.matrix import Dense, Matrix
from jinfer.ops.pool import Pool, reserve_pool
from jinfer.ops.rope import Rope, Rotation, rotation_of

Cache = tuple[Pool, ...]


class Params(struct.PyTreeNode):
    embedding: Matrix
    rope: Rope
    layers: tuple[Layer, ...]
    head: Head


def load_decoder(source: Source, layer: Callable[[str], Layer], rope: Rope) -> Params:
    c = source.config
    embedding = source.matrix("token_embd.weight", c.vocab_size, c.width)
    output = source.dense("output", c.vocab_size, c.width) if "output.weight" in source else Dense(embedding)
    layers = tuple(layer(f"blk.{index}") for index in range(c.layers))
    return Params(embedding, rope, layers, Head(source.norm("output_norm", c.width), output))


def reserve_cache(config: Config, pages: int, types: tuple[str, str], backend: Backend) -> Cache:
    return tuple(reserve_pool(pages, config.kv_heads, config.head_size, types, backend) for _ in range(config.layers))


def trunk(params: Params, cache: Cache, batch: Batch) -> tuple[jax.Array, Cache]:
    """Everything before the head: the hidden states [T, D], and the cache with the batch in it."""
    x, rotation = embed(params.embedding, batch.tokens, batch.rows), rotation_of(params.rope, batch)
    pools = []
    for layer, pool in zip(params.layers, cache, strict=True):
        x, pool = _layer(layer, pool, batch, rotation, x)
        pools.append(pool)
    return x, tuple(pools)


@jax.jit  # so that layers of one shape are traced once
def _layer(layer: Layer, pool: Pool, batch: Batch, rotation: Rotation, x: jax.Array) -> tuple[jax.Array, Pool]:
    x, pool = attention(layer.mixer, pool, batch, rotation, x)
    return feed_forward(layer.feed_forward, batch.rows, x), pool
