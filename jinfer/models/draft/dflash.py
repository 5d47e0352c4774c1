"""DFlash: a few Qwen3 layers that fill in a block of masked tokens at once, over keys made from the target's taps."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.decoder import ModelCache, Params
from jinfer.models.draft.dflash2 import Convolutions, Selector, convolved_layer, load_convolutions, load_selector
from jinfer.models.draft.dflash_sizes import DFlashSizes, read_sizes
from jinfer.models.draft.head import EXCLUDED
from jinfer.models.layers.dense import MLP, Attention, LMHead, load_attention, load_feed_forward
from jinfer.models.layers.rope import load_rope
from jinfer.models.loader import WeightLoader
from jinfer.ops.attention import AttentionMask
from jinfer.ops.batch import Batch, ImageEmbeddings
from jinfer.ops.embed import embed
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix
from jinfer.ops.rope import Rope, Rotation, rotation_of
from jinfer.options.model import ModelOptions


class BlockLayer(struct.PyTreeNode):
    attention: Attention
    feed_forward: MLP
    convolutions: tuple[Convolutions, Convolutions] | None


class DraftState(NamedTuple):
    """A thought. The head runs once for all depths, since reading it costs about as much as reading the layers."""

    firsts: jax.Array  # int32 [S]: the row of each sequence's first draft
    logits: jax.Array  # [T, outputs]
    selections: jax.Array | None  # [T, rank], for the selector


class DFlash(struct.PyTreeNode):
    """A `DraftHead` with a pool for each layer, and no states."""

    embedding: WeightMatrix
    rope: Rope
    join: Linear
    context_norm: RMSNorm
    layers: tuple[BlockLayer, ...]
    head: LMHead
    ids: jax.Array | None  # int32 [outputs]: the target's token for each row of a reduced head
    selector: Selector | None
    sizes: DFlashSizes = struct.field(pytree_node=False)

    def extend(
        self, cache: ModelCache, taps: Sequence[jax.Array], batch: Batch, overlay: ImageEmbeddings | None = None
    ) -> ModelCache:
        # Of a residual of several streams, it reads their mean.
        means = [tap.reshape(len(tap), -1, self.embedding.shape[1]).mean(axis=1) for tap in taps]
        (context,) = project(jnp.hstack(means), NO_NORM, [self.join], batch.rows)
        rotation = rotation_of(self.rope, batch)
        readers = [layer.attention.replace(norm=self.context_norm) for layer in self.layers]
        return ModelCache({i: readers[i].remember(context, pool, batch, rotation) for i, pool in cache.kv.items()}, {})

    def start_draft(self, cache: ModelCache, batch: Batch) -> tuple[DraftState, ModelCache]:
        (span, positions), (first, _, start, _) = batch.places().T, jnp.asarray(batch.spans).T
        ages, rotation, pools = positions - start[span], rotation_of(self.rope, batch), {}
        x = embed(self.embedding, jnp.where(ages == 0, batch.tokens, self.sizes.mask_token), batch.rows)
        x *= self.sizes.embedding_scale
        for index, layer in enumerate(self.layers):
            x, pools[index] = _layer(layer, x, cache.kv[index], batch, rotation, ages)
        selections = project(x, self.head.norm, [self.selector.hidden], batch.rows)[0] if self.selector else None
        return DraftState(first + 1, self.head(x, batch.rows), selections), ModelCache(pools, {})

    def draft_step(
        self, cache: ModelCache, thought: DraftState, batch: Batch, depth: jax.Array
    ) -> tuple[jax.Array, DraftState, ModelCache]:
        rows, cap = thought.firsts + depth, self.sizes.logit_cap
        logits, tokens = thought.logits[rows] * self.sizes.logit_scale, self.ids
        if cap:
            logits = cap * jnp.tanh(logits / cap)
        if self.selector and thought.selections is not None:
            logits, tokens = self.selector(logits, self.ids, thought.selections[rows], batch)
        if tokens is not None:
            excluded = jnp.full((len(rows), self.sizes.vocabulary), EXCLUDED, logits.dtype)
            logits = excluded.at[jnp.arange(len(rows))[:, None], tokens].set(logits, mode="drop")
        return logits, thought, cache


@jax.jit  # so that layers of one shape are traced once
def _layer(
    layer: BlockLayer, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation, ages: jax.Array
) -> tuple[jax.Array, KVCache]:
    if layer.convolutions:
        blocks = layer.attention, layer.feed_forward
        return convolved_layer(blocks, layer.convolutions, x, pool, batch, rotation, ages)
    x, pool = layer.attention(x, pool, batch, rotation)
    return layer.feed_forward(x, batch.rows), pool


def load(source: WeightLoader, target: Params, options: ModelOptions) -> DFlash:
    c, sizes = source.config, read_sizes(source.header, source.config)

    def layer(prefix: str, window: int) -> BlockLayer:
        attention = load_attention(source, prefix, head_norms=True).replace(mask=AttentionMask(sizes.causal, window))
        convolutions = None
        if sizes.second:
            first, second = (load_convolutions(source, f"{prefix}.{x}_conv", sizes.second) for x in ("attn", "ffn"))
            convolutions = first, second
        return BlockLayer(attention, load_feed_forward(source, prefix), convolutions)

    own_embedding, own_head = "token_embd.weight" in source, "output.weight" in source
    return DFlash(
        embedding=source.matrix("token_embd.weight", c.vocab_size, c.width) if own_embedding else target.embedding,
        rope=load_rope(source, options, interleaved=False),
        join=source.dense("fc", c.width, len(sizes.taps) * c.width),
        context_norm=source.norm("enc.output_norm", c.width),
        layers=tuple(layer(f"blk.{index}", window) for index, window in enumerate(sizes.windows)),
        head=LMHead(
            source.norm("output_norm", c.width),
            source.dense("output", sizes.outputs, c.width) if own_head else target.head.output,
        ),
        ids=source.token_ids("d2t", sizes.outputs) if "d2t" in source else None,
        selector=load_selector(source, sizes.second) if sizes.second else None,
        sizes=sizes,
    )
