"""Embeddings of the hashed n-grams that end at each token, which one delta net's layer adds to the streams."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.config import NgramSizes
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import Batch
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, WeightMatrix
from jinfer.ops.ngrams import Convolution, Hashes, HostTable, add_ngrams, embed_ngrams
from jinfer.ops.rope import Rotation
from jinfer.ops.windows import slide


class NgramStates(struct.PyTreeNode):
    tokens: jax.Array  # int32 [slots, order - 1]: the last ones
    window: jax.Array  # float32 [slots, reach, M * D]: the convolution's last inputs
    mixer: Any


class NgramRule(struct.PyTreeNode):
    mixer: Any  # its rule

    def advance(self, saved: list[jax.Array], states: NgramStates, batch: Batch) -> NgramStates:
        tokens, window = slide(states.tokens, batch.tokens, batch), slide(states.window, saved[0], batch)
        return NgramStates(tokens, window, self.mixer.advance(saved[1:], states.mixer, batch))


class NgramEmbedding(struct.PyTreeNode):
    """A recurrent mixer, before which the n-grams are added."""

    table: WeightMatrix | HostTable
    projections: list[Linear]  # to a key for each stream, and to the value
    convolution: Convolution
    mixer: Any
    hashes: Hashes = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, states: NgramStates, batch: Batch, rotation: Rotation) -> tuple[Any, ...]:
        """X [T, M * D] -> mixer(X + W + silu(convolution(norm(W)))), where W = gate(key(e) . X) * value(e)"""
        e, tokens = embed_ngrams(self.table, self.hashes, states.tokens, batch)
        keys, value = project(e, NO_NORM, self.projections, batch.rows)
        x, window, inputs = add_ngrams(x, keys, value, self.convolution, states.window, batch)
        x, own, *saved = self.mixer(x, states.mixer, batch, rotation)
        return x, NgramStates(tokens, window, own), inputs, *saved

    @property
    def rule(self) -> NgramRule:
        return NgramRule(self.mixer.rule)


def calls_host(mixer: Any) -> bool:
    return isinstance(mixer, NgramEmbedding) and isinstance(mixer.table, HostTable)


def state_shapes(sizes: NgramSizes, width: int, slots: int, mixer: Any) -> NgramStates:
    like: Any = jax.ShapeDtypeStruct
    return NgramStates(like((slots, sizes.order - 1), jnp.int32), like((slots, sizes.reach, width), jnp.float32), mixer)


def load_ngrams(source: WeightLoader, prefix: str, sizes: NgramSizes, mixer: Any) -> NgramEmbedding:
    width, streams, found = source.config.width, source.config.residual_width, len(sizes.moduli) * sizes.head_size
    projections = [source.dense(f"{prefix}.ple_key", streams, found), source.dense(f"{prefix}.ple_value", width, found)]
    key, query, last = (source.norm(f"{prefix}.ple_norm_{role}", streams) for role in ("key", "query", "conv"))
    return NgramEmbedding(
        table=source.table(sizes.rows, sizes.head_size, beside=f"{prefix}.ple_key.weight"),
        projections=projections,
        convolution=Convolution((key, query, last), source.floats(f"{prefix}.ple_conv1d.weight", streams, sizes.taps)),
        mixer=mixer,
        hashes=Hashes(sizes.multipliers, sizes.moduli, sizes.offsets, sizes.boundary),
    )
