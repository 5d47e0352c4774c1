"""A model is an embedding, a list of layers and a head."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.config import Config
from jinfer.models.layers import Head
from jinfer.models.source import Source
from jinfer.ops.batch import Batch, Rows
from jinfer.ops.delta import States
from jinfer.ops.embed import embed
from jinfer.ops.matrix import Dense, Matrix
from jinfer.ops.pool import Pool, pool_shapes
from jinfer.ops.rope import Rope, Rotation, rotation_of


class Layer(struct.PyTreeNode):
    """Two blocks: pytrees of weights that can be called, and that add their result to x [T, D]."""

    mixer: Callable[[jax.Array, Any, Batch, Rotation], tuple[jax.Array, Any]]
    feed_forward: Callable[[jax.Array, Rows], jax.Array]


class Params(struct.PyTreeNode):
    embedding: Matrix
    rope: Rope
    layers: tuple[Layer, ...]
    head: Head


class Cache(struct.PyTreeNode):
    """By layer. The first axis of every array is the page in `pools`, and the slot in `states`."""

    pools: dict[int, Pool]
    states: dict[int, States]


def load_decoder(source: Source, layer: Callable[[str, bool], Layer], rope: Rope) -> Params:
    c = source.config
    embedding = source.matrix("token_embd.weight", c.vocab_size, c.width)
    output = source.dense("output", c.vocab_size, c.width) if "output.weight" in source else Dense(embedding)
    layers = tuple(layer(f"blk.{index}", recurrent) for index, recurrent in enumerate(c.recurrent))
    return Params(embedding, rope, layers, Head(source.norm("output_norm", c.width), output))


def cache_shapes(config: Config, pages: int, slots: int, types: tuple[str, str]) -> Cache:
    """A cache with shapes in place of its arrays."""
    pool = pool_shapes(pages, config.kv_heads, config.head_size, types)
    cache = Cache({index: pool for index, recurrent in enumerate(config.recurrent) if not recurrent}, {})
    if d := config.delta:
        shapes = (slots, d.taps - 1, d.channels), (slots, d.value_heads, d.head_size, d.head_size)
        states = jax.eval_shape(lambda: States(*(jnp.zeros(shape, jnp.float32) for shape in shapes)))
        cache.states.update({index: states for index, recurrent in enumerate(config.recurrent) if recurrent})
    return cache


def trunk(params: Params, cache: Cache, batch: Batch) -> tuple[jax.Array, Cache]:
    """Everything before the head: the hidden states [T, D], and the cache with the batch in it."""
    x, rotation = embed(params.embedding, batch.tokens, batch.rows), rotation_of(params.rope, batch)
    cache = Cache(dict(cache.pools), dict(cache.states))
    for index, layer in enumerate(params.layers):
        memory: dict[int, Any] = cache.pools if index in cache.pools else cache.states
        x, memory[index] = _layer(layer, x, memory[index], batch, rotation)
    return x, cache


@jax.jit  # so that layers of one shape are traced once
def _layer(layer: Layer, x: jax.Array, memory: Any, batch: Batch, rotation: Rotation) -> tuple[jax.Array, Any]:
    x, memory = layer.mixer(x, memory, batch, rotation)
    return layer.feed_forward(x, batch.rows), memory
