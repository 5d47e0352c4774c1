"""Embeddings of the hashed n-grams that end at each token, which are added to the residual before one delta net."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.config import TABLE, TABLE_SCALE, NgramSizes
from jinfer.models.layers.base import CacheSize, KVTypes, MixerSpec
from jinfer.models.tensors import Kind, TensorScope, TensorSpec
from jinfer.ops.batch import Batch
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, WeightMatrix
from jinfer.ops.ngrams import FP8, Convolution, Hashes, HostTable, add_ngrams, embed_ngrams
from jinfer.ops.op_spec import OpSpec
from jinfer.ops.windows import slide
from jinfer.weights.decode import DECODERS


class NgramState(struct.PyTreeNode):
    tokens: jax.Array  # int32 [slots, order - 1]: the last ones
    window: jax.Array  # float32 [slots, reach, M * D]: the convolution's last inputs
    mixer: Any


class NgramRule(struct.PyTreeNode):
    """Advances an `NgramState` over inputs that a forward pass has saved."""

    mixer: Any  # the mixer's own rule

    def advance(self, saved: list[jax.Array], state: NgramState, batch: Batch) -> NgramState:
        tokens = slide(state.tokens, batch.tokens, batch)
        window = slide(state.window, saved[0], batch)
        return NgramState(tokens, window, self.mixer.advance(saved[1:], state.mixer, batch))


class NgramEmbedding(struct.PyTreeNode):
    """Adds the n-grams' embeddings to the residual, and then runs a recurrent mixer."""

    table: WeightMatrix | HostTable
    projections: list[Linear]  # to a key for each residual stream, and to the value
    convolution: Convolution
    mixer: Any
    hashes: Hashes = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array, state: NgramState, batch: Batch, rotation: None) -> tuple[Any, ...]:
        """Computes mixer(X + W + silu(convolution(norm(W)))) for X [T, M * D], with W = gate(key(e) . X) * value(e)."""
        embeddings, tokens = embed_ngrams(self.table, self.hashes, state.tokens, batch)
        keys, value = project(embeddings, NO_NORM, self.projections, batch.rows)
        x, window, inputs = add_ngrams(x, keys, value, self.convolution, state.window, batch)
        x, mixer_state, *mixer_inputs = self.mixer(x, state.mixer, batch, rotation)
        return x, NgramState(tokens, window, mixer_state), inputs, *mixer_inputs

    @property
    def rule(self) -> NgramRule:
        return NgramRule(self.mixer.rule)


def calls_host(mixer: Any) -> bool:
    """Says whether a program with this mixer calls back to the host for rows of a table."""
    return isinstance(mixer, NgramEmbedding) and isinstance(mixer.table, HostTable)


@dataclass(frozen=True)
class NgramSpec(MixerSpec):
    """Describes n-gram embeddings, and the recurrent mixer that follows them."""

    sizes: NgramSizes
    residual_width: int
    mixer: MixerSpec

    def tensors(self, scope: TensorScope) -> NgramEmbedding:
        sizes = self.sizes
        width = self.residual_width
        embedding_width = len(sizes.moduli) * sizes.head_size
        mixer = self.mixer.tensors(scope)
        key = scope.linear("ple_key", width, embedding_width)
        value = scope.linear("ple_value", scope.config.width, embedding_width)
        key_norm, query_norm, conv_norm = (scope.norm(f"ple_norm_{role}", width) for role in ("key", "query", "conv"))
        weight = scope.floats("ple_conv1d.weight", width, sizes.taps, transposed=True)
        return NgramEmbedding(
            table=self._table(TensorScope(scope.header, scope.config)),
            projections=[key, value],
            convolution=Convolution((key_norm, query_norm, conv_norm), weight),
            mixer=mixer,
            hashes=Hashes(sizes.multipliers, sizes.moduli, sizes.offsets, sizes.boundary),
        )

    def cache_shapes(self, size: CacheSize) -> NgramState:
        shape_of: Any = jax.ShapeDtypeStruct
        tokens = shape_of((size.slots, self.sizes.order - 1), jnp.int32)
        window = shape_of((size.slots, self.sizes.reach, self.residual_width), jnp.float32)
        return NgramState(tokens, window, self.mixer.cache_shapes(size))

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        return self.mixer.ops(kv_types, devices)

    def _table(self, scope: TensorScope) -> Any:
        """Describes the table, which may be padded with more rows than the hashes reach."""
        header = scope.header
        table = scope.find(TABLE, types={*DECODERS, FP8})
        if table.shape[1:] != (self.sizes.head_size,) or not self.sizes.rows <= table.shape[0] < 2**31:
            wanted = f"{self.sizes.rows:,} or more rows of {self.sizes.head_size}, and fewer than 2^31"
            raise header.error(f"tensor {TABLE!r} has the shape {list(table.shape)}, not {wanted}")
        scale = header.tensors.get(TABLE_SCALE)
        if scale and (scale.shape != (1,) or scale.format.name != "F32"):
            raise header.error(f"tensor {TABLE_SCALE!r} should be one number in F32")
        return TensorSpec(table, table.shape, Kind.TABLE, scale=scale)
