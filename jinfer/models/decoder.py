"""The forward pass of a decoder: an embedding, a list of layers and an LM head.

Sublayers are numbered in the order that they run. The embedding is -1, layer i has 2i and 2i + 1, and the head is last.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.layers.lm_head import LMHead
from jinfer.ops.batch import Batch, BatchRows, ImageEmbeddings
from jinfer.ops.embed import embed
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.matrix import WeightMatrix
from jinfer.ops.rope import Rope, Rotation, rotation_of

EMBEDDING = -1


class Layer(struct.PyTreeNode):
    """Two sublayers: pytrees of weights that can be called, and that add their result to x [T, D].

    A mixer also returns its new KV cache or state. A recurrent one then returns the inputs that advanced its state, and
    has a `rule` that can `advance` a state by those. Where the residual is M streams, D stands for M * D.
    """

    mixer: Callable[[jax.Array, Any, Batch, Rotation | None], tuple[Any, ...]]
    feed_forward: Callable[[jax.Array, BatchRows], jax.Array]
    rope: int | None = struct.field(pytree_node=False)  # which of the model's `ropes` the mixer takes, if any


class Params(struct.PyTreeNode):
    """A decoder's weights."""

    embedding: WeightMatrix
    ropes: tuple[Rope, ...]
    layers: tuple[Layer, ...]
    head: LMHead
    streams: int = struct.field(pytree_node=False, default=1)  # of the residual; each starts as the embedding


class ModelCache(struct.PyTreeNode):
    """The KV caches and recurrent states, by layer. An array's first axis is the page in `kv`, or the slot in `states`.

    Saved conversations depend on the order of the leaves.
    """

    kv: dict[int, KVCache]
    states: dict[int, Any]


class Activations(struct.PyTreeNode):
    """The results of a forward pass, apart from the cache."""

    hidden: jax.Array  # [T, D], for the head
    taps: dict[int, jax.Array]  # [T, D] after so many layers, for drafters
    saved: dict[int, list[jax.Array]]  # by recurrent layer: enough to advance its state over a tentative span


def select_sublayers(params: Params, sublayers: range) -> Params:
    """Keeps the layers that have any of these sublayers, with None in place of every other sublayer."""

    def kept(sublayer: int, weights: Any) -> Any:
        return weights if sublayer in sublayers else None

    layers = []
    for index in range(max(0, sublayers.start) // 2, (sublayers.stop + 1) // 2):
        layer = params.layers[index]
        mixer = kept(2 * index, layer.mixer)
        layers.append(Layer(mixer, kept(2 * index + 1, layer.feed_forward), kept(2 * index, layer.rope)))
    return params.replace(embedding=kept(EMBEDDING, params.embedding), layers=tuple(layers), head=None)


def forward(
    params: Params, cache: ModelCache, batch: Batch, taps: Sequence[int] = (), x: Any = None
) -> tuple[Activations, ModelCache]:
    """Runs everything before the LM head, and gives the cache with the batch in it.

    With only some sublayers, it goes on from x [T, D], and numbers the layers from 0. If they include the embedding,
    x is the `ImageEmbeddings` of any images.
    """
    if params.embedding is not None:
        with jax.named_scope("embedding"):
            x = _embed(params, batch, x)
    ropes = sorted({layer.rope for layer in params.layers if layer.rope is not None})
    rotations: dict[int | None, Rotation] = {rope: rotation_of(params.ropes[rope], batch) for rope in ropes}
    kv = dict(cache.kv)
    states = dict(cache.states)
    saved: dict[int, list[jax.Array]] = {}
    residuals = [x]
    for index, layer in enumerate(params.layers):
        rotation = rotations.get(layer.rope)
        with jax.named_scope(f"layer_{index}"):
            if index in kv:
                x, kv[index] = run_sublayer(layer.mixer, x, kv[index], batch, rotation)
            elif index in states:
                x, states[index], *saved[index] = run_sublayer(layer.mixer, x, states[index], batch, rotation)
            if layer.feed_forward is not None:
                x = run_sublayer(layer.feed_forward, x, batch.rows)
        residuals.append(x)
    return Activations(x, {tap: residuals[tap] for tap in taps}, saved), ModelCache(kv, states)


def run_sublayer(sublayer: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a sublayer under the name of its class, which profiles show."""
    with jax.named_scope(type(sublayer).__name__):
        return _sublayer(sublayer, *arguments)


def rules_of(params: Params, layers: Iterable[int]) -> dict[int, Any]:
    """Gives the rules by which these recurrent layers advance their states."""
    return {index: cast(Any, params.layers[index].mixer).rule for index in layers}


def commit(rules: dict[int, Any], saved: Any, states: dict[int, Any], batch: Batch) -> dict[int, Any]:
    """Advances the states over a batch's rows, whose inputs a tentative run has `saved`. It reads no weight matrix."""
    return {index: _advance(rule, saved[index], states[index], batch) for index, rule in rules.items()}


def _embed(params: Params, batch: Batch, images: ImageEmbeddings | None) -> jax.Array:
    x = embed(params.embedding, batch.tokens, batch.rows)
    if images is not None:
        x = images.over(x)
    return jnp.tile(x, params.streams) if params.streams > 1 else x


@jax.jit
def _advance(rule: Any, *arguments: Any) -> Any:
    return rule.advance(*arguments)


@jax.jit  # so that sublayers of one shape are traced once
def _sublayer(sublayer: Callable[..., Any], *arguments: Any) -> Any:
    return sublayer(*arguments)
