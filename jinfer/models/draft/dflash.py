"""DFlash: a few Qwen3 layers that fill in a block of masked tokens at once, over keys made from the target's taps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jinfer.models.config import read_config
from jinfer.models.decoder import ModelCache
from jinfer.models.draft.dflash2 import Convolutions, Selector, convolution_tensors, convolved_layer, selector_tensors
from jinfer.models.draft.dflash_sizes import DFlashSizes, read_sizes
from jinfer.models.draft.head import EXCLUDED
from jinfer.models.layers.attention import Attention, AttentionSpec
from jinfer.models.layers.lm_head import LMHead
from jinfer.models.layers.mlp import MLP, MLPSpec
from jinfer.models.layers.rope import RopeSpec, read_rope
from jinfer.models.loader import WeightLoader
from jinfer.models.sharding import by_vocabulary
from jinfer.models.specs import LayerSpec, ModelSpec, NetworkSpec
from jinfer.ops.attention import AttentionMask
from jinfer.ops.batch import Batch, ImageEmbeddings
from jinfer.ops.embed import embed
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix
from jinfer.ops.rope import Rope, Rotation, rotation_of
from jinfer.options.model import ModelOptions
from jinfer.weights.header import Header


class DFlashLayer(struct.PyTreeNode):
    attention: Attention
    feed_forward: MLP
    convolutions: tuple[Convolutions, Convolutions] | None  # DFlash2's, around each sublayer


class DraftState(NamedTuple):
    """A draft's logits at every depth. The head runs only once, since it costs about as much as the layers."""

    first_rows: jax.Array  # int32 [S]: the row of each sequence's first draft
    logits: jax.Array  # [T, outputs]
    selections: jax.Array | None  # [T, rank], for the selector


class DFlash(struct.PyTreeNode):
    """A `DraftHead` with a KV cache for each layer, and no states."""

    embedding: WeightMatrix
    rope: Rope
    context_projection: Linear  # of the target's taps, side by side
    context_norm: RMSNorm
    layers: tuple[DFlashLayer, ...]
    head: LMHead
    token_ids: jax.Array | None  # int32 [outputs]: the target's token for each row of a reduced head
    selector: Selector | None
    sizes: DFlashSizes = struct.field(pytree_node=False)

    def extend(
        self, cache: ModelCache, taps: Sequence[jax.Array], batch: Batch, images: ImageEmbeddings | None = None
    ) -> ModelCache:
        # Where the target's residual has several streams, the drafter reads their mean.
        means = [tap.reshape(len(tap), -1, self.embedding.shape[1]).mean(axis=1) for tap in taps]
        (context,) = project(jnp.hstack(means), NO_NORM, [self.context_projection], batch.rows)
        rotation = rotation_of(self.rope, batch)
        kv = {}
        for index, layer in enumerate(self.layers):
            attention = layer.attention.replace(norm=self.context_norm)
            kv[index] = attention.store(context, cache.kv[index], batch, rotation)
        return ModelCache(kv, {})

    def start_draft(self, cache: ModelCache, batch: Batch) -> tuple[DraftState, ModelCache]:
        spans, positions = batch.locate_rows()
        offsets = positions - batch.start_positions[spans]  # of each row within its span
        rotation = rotation_of(self.rope, batch)
        x = embed(self.embedding, jnp.where(offsets == 0, batch.tokens, self.sizes.mask_token), batch.rows)
        x *= self.sizes.embedding_scale
        kv = {}
        for index, layer in enumerate(self.layers):
            with jax.named_scope(f"layer_{index}"):
                x, kv[index] = _layer(layer, x, cache.kv[index], batch, rotation, offsets)
        selections = None
        if self.selector:
            (selections,) = project(x, self.head.norm, [self.selector.hidden], batch.rows)
        return DraftState(batch.first_rows + 1, self.head(x, batch.rows), selections), ModelCache(kv, {})

    def draft_step(
        self, cache: ModelCache, state: DraftState, batch: Batch, depth: jax.Array
    ) -> tuple[jax.Array, DraftState, ModelCache]:
        rows = state.first_rows + depth
        logits = state.logits[rows] * self.sizes.logit_scale
        if self.sizes.logit_cap:
            logits = self.sizes.logit_cap * jnp.tanh(logits / self.sizes.logit_cap)
        tokens = self.token_ids
        if self.selector and state.selections is not None:
            logits, tokens = self.selector(logits, self.token_ids, state.selections[rows], batch)
        if tokens is not None:
            excluded = jnp.full((len(rows), self.sizes.vocabulary), EXCLUDED, logits.dtype)
            logits = excluded.at[jnp.arange(len(rows))[:, None], tokens].set(logits, mode="drop")
        return logits, state, cache


@jax.jit  # so that layers of one shape are traced once
def _layer(
    layer: DFlashLayer, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation, offsets: jax.Array
) -> tuple[jax.Array, KVCache]:
    if layer.convolutions:
        sublayers = layer.attention, layer.feed_forward
        return convolved_layer(sublayers, layer.convolutions, x, cache, batch, rotation, offsets)
    with jax.named_scope("Attention"):
        x, cache = layer.attention(x, cache, batch, rotation)
    with jax.named_scope("MLP"):
        return layer.feed_forward(x, batch.rows), cache


@dataclass(frozen=True, eq=False)
class DFlashSpec(NetworkSpec):
    """Describes a DFlash or DFlash2 drafter for a `target` model."""

    sizes: DFlashSizes
    rope: RopeSpec
    target: ModelSpec

    def tensors(self) -> DFlash:
        """Gives the drafter's weights. It borrows the target's embedding and head unless its file has others."""
        scope = self.scope
        sizes = self.sizes
        width = self.config.width
        embedding = self.target.embedding_tensor()
        if "token_embd.weight" in scope:
            sharding = by_vocabulary(sizes.vocabulary)
            embedding = scope.matrix("token_embd.weight", sizes.vocabulary, width, sharding=sharding)
        output = self.target.head_tensors().output
        if "output.weight" in scope:
            output = scope.linear("output", sizes.outputs, width, by_vocabulary(sizes.outputs))
        weights = DFlash(
            embedding=embedding,
            rope=self.rope.tensors(scope),
            context_projection=scope.linear("fc", width, len(sizes.taps) * width),
            context_norm=scope.norm("enc.output_norm", width),
            layers=tuple(self._layer_tensors(index) for index in range(len(self.layers))),
            head=LMHead(scope.norm("output_norm", width), output),
            token_ids=scope.integers("d2t", sizes.outputs) if "d2t" in scope else None,
            selector=selector_tensors(scope, sizes.dflash2) if sizes.dflash2 else None,
            sizes=sizes,
        )
        scope.refuse_unused(weights)
        return weights

    def prepare(self, loader: WeightLoader, options: ModelOptions) -> DFlash:
        weights: Any = self.tensors()
        if weights.token_ids:
            token_ids = loader.read(weights.token_ids)
            if ((token_ids < 0) | (token_ids >= self.sizes.vocabulary)).any():
                raise self.header.error("tensor 'd2t' names tokens outside the vocabulary")
            weights = weights.replace(token_ids=token_ids.astype(np.int32))
        return weights.replace(rope=self.rope.load(self.scope, loader, options))

    def _layer_tensors(self, index: int) -> DFlashLayer:
        scope = self.scope.within(f"blk.{index}.")
        layer = self.layers[index]
        convolutions = None
        if self.sizes.dflash2:
            around_attention = convolution_tensors(scope.within("attn_conv_"), self.sizes.dflash2)
            convolutions = around_attention, convolution_tensors(scope.within("ffn_conv_"), self.sizes.dflash2)
        return DFlashLayer(layer.mixer.tensors(scope), layer.feed_forward.tensors(scope), convolutions)


def read_spec(header: Header, target: ModelSpec) -> DFlashSpec:
    config = read_config(header)
    sizes = read_sizes(header, config)
    rope = read_rope(header, config)
    layers = []
    for window in sizes.windows:
        attention = AttentionSpec.of(config, rope, qk_norm=True, mask=AttentionMask(sizes.causal, window))
        layers.append(LayerSpec(attention, MLPSpec(config.ffn_width)))
    return DFlashSpec(header, config, tuple(layers), sizes, rope, target)
