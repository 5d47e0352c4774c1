"""A model is an embedding, a list of layers and a head."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.config import Config
from jinfer.models.layers import ngrams
from jinfer.models.layers.dense import LMHead
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import Batch, BatchRows, ImageEmbeddings
from jinfer.ops.delta import DeltaNetState
from jinfer.ops.embed import embed
from jinfer.ops.kv_cache import KVCache, kv_cache_shapes
from jinfer.ops.matrix import Linear, WeightMatrix
from jinfer.ops.rope import Rope, Rotation, rotation_of


class Layer(struct.PyTreeNode):
    """Two blocks: pytrees of weights that can be called, and that add their result to x [T, D].

    A mixer also gives its new pool or states. One that is recurrent then gives the inputs that moved its states, and
    has a `rule` that can `advance` them by those. Where the residual is M streams, D stands for M * D.
    """

    mixer: Callable[[jax.Array, Any, Batch, Rotation], tuple[Any, ...]]
    feed_forward: Callable[[jax.Array, BatchRows], jax.Array]


class Params(struct.PyTreeNode):
    embedding: WeightMatrix
    rope: Rope
    layers: tuple[Layer, ...]
    head: LMHead
    streams: int = struct.field(pytree_node=False, default=1)  # of the residual; each starts as the embedding


class ModelCache(struct.PyTreeNode):
    """By layer. The first axis of every array is the page in `pools`, and the slot in `states`."""

    kv: dict[int, KVCache]
    states: dict[int, Any]


class Activations(struct.PyTreeNode):
    """What a batch leaves behind, apart from the cache."""

    hidden: jax.Array  # [T, D], for the head
    taps: dict[int, jax.Array]  # [T, D] after so many layers, for drafters
    saved: dict[int, list[jax.Array]]  # by recurrent layer: enough to advance its states over a tentative span


def load_decoder(
    source: WeightLoader,
    layer: Callable[[str, bool], Layer],
    rope: Rope,
    load_head: Callable[[Linear], LMHead] | None = None,
) -> Params:
    c = source.config
    embedding = source.matrix("token_embd.weight", c.vocab_size, c.width)
    output = source.dense("output", c.vocab_size, c.width) if "output.weight" in source else Linear(embedding)
    layers = tuple(layer(f"blk.{index}", recurrent) for index, recurrent in enumerate(c.recurrent))
    head = load_head(output) if load_head else LMHead(source.norm("output_norm", c.width), output)
    return Params(embedding, rope, layers, head, c.residual_width // c.width)


def cache_shapes(config: Config, pages: int, slots: int, types: tuple[str, str]) -> ModelCache:
    """A cache with shapes in place of its arrays."""
    attending = [index for index, recurrent in enumerate(config.recurrent) if not recurrent]
    cache = ModelCache({index: pool_of(config, index, pages, types) for index in attending}, {})
    if d := config.delta:
        shapes = (slots, d.taps - 1, d.channels), (slots, d.value_heads, d.head_size, d.head_size)
        states = jax.eval_shape(lambda: DeltaNetState(*(jnp.zeros(shape, jnp.float32) for shape in shapes)))
        cache.states.update({index: states for index, recurrent in enumerate(config.recurrent) if recurrent})
    if n := config.ngrams:
        cache.states[n.layer] = ngrams.state_shapes(n, config.residual_width, slots, cache.states[n.layer])
    return cache


def pool_of(config: Config, block: int, pages: int, types: tuple[str, str]) -> KVCache:
    """With shapes in place of its arrays."""
    index = (config.indexer.head_size, group) if config.indexer and (group := config.group_of(block)) else None
    return _pool_shapes(pages, config.kv_heads, config.head_size, types, index)


_pool_shapes = functools.lru_cache(maxsize=8)(kv_cache_shapes)  # which traces, and most layers are alike


def select_sublayers(params: Params, blocks: range) -> Params:
    """Only these blocks, with None for what is left out. Block -1 is the embedding, and layer i has 2i and 2i + 1."""

    def kept(block: int, part: Any) -> Any:
        return part if block in blocks else None

    layers = range(max(0, blocks.start) // 2, (blocks.stop + 1) // 2)
    return params.replace(
        embedding=kept(-1, params.embedding),
        layers=tuple(
            Layer(kept(2 * i, params.layers[i].mixer), kept(2 * i + 1, params.layers[i].feed_forward)) for i in layers
        ),
        head=None,
    )


def forward(
    params: Params, cache: ModelCache, batch: Batch, taps: Sequence[int] = (), x: Any = None
) -> tuple[Activations, ModelCache]:
    """Everything before the head, or a `cut` of it that goes on from x [T, D]. The cache gains the batch.

    A cut that has the embedding takes the `ImageEmbeddings` of any images for x.
    """
    xs = [x if params.embedding is None else _embed(params, batch, x)]
    cache, saved = ModelCache(dict(cache.kv), dict(cache.states)), {}
    rotation = rotation_of(params.rope, batch) if cache.kv else None
    for index, layer in enumerate(params.layers):
        x, memory = xs[-1], cache.kv if index in cache.kv else cache.states
        if index in memory:
            x, memory[index], *saved[index] = _call(layer.mixer, x, memory[index], batch, rotation)
        xs.append(x if layer.feed_forward is None else _call(layer.feed_forward, x, batch.rows))
    return Activations(xs[-1], {tap: xs[tap] for tap in taps}, {index: saved[index] for index in cache.states}), cache


def _embed(params: Params, batch: Batch, overlay: ImageEmbeddings | None) -> jax.Array:
    x = embed(params.embedding, batch.tokens, batch.rows)
    x = x if overlay is None else overlay.over(x)
    return jnp.tile(x, params.streams) if params.streams > 1 else x


def rules_of(params: Params, layers: Iterable[int]) -> dict[int, Any]:
    """Of recurrent layers."""
    return {index: cast(Any, params.layers[index].mixer).rule for index in layers}


def commit(rules: dict[int, Any], saved: Any, states: dict[int, Any], batch: Batch) -> dict[int, Any]:
    """Moves the states over a batch's rows, whose inputs a tentative run has `saved`. No matrix of weights is read."""
    return {index: _advance(rule, saved[index], states[index], batch) for index, rule in rules.items()}


@jax.jit
def _advance(rule: Any, *arguments: Any) -> Any:
    return rule.advance(*arguments)


@jax.jit  # so that blocks of one shape are traced once
def _call(block: Callable[..., Any], *arguments: Any) -> Any:
    return block(*arguments)
