"""The multi-token prediction block: one more layer, on a token and the hidden state of the token before.

Where the residual is M streams, so is that hidden state, and D stands for M * D.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.arch import qwen4exp, qwen35
from jinfer.models.config import Config
from jinfer.models.decoder import ModelCache, Params, pool_of
from jinfer.models.layers.dense import MLP, Attention, LMHead
from jinfer.models.layers.hyper_connections import HyperMixer, HyperMoE, load_stream_head
from jinfer.models.layers.moe import MoE
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import Batch, ImageEmbeddings
from jinfer.ops.embed import embed
from jinfer.ops.hyper_connections import normalise_streams
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix, normalise
from jinfer.ops.rope import Rope, rotation_of
from jinfer.weights.header import Header, Tensor


class Mtp(struct.PyTreeNode):
    """A `DraftHead`. Its state is the target's residual at a sequence's last token, and its thought is h [S, D]."""

    embedding: WeightMatrix
    rope: Rope
    target_norm: RMSNorm  # h is the target's last residual after this
    input_norms: tuple[RMSNorm, RMSNorm]  # of the embedding and of h
    join: Linear
    attention: Attention | HyperMixer
    feed_forward: MLP | MoE | HyperMoE
    head: LMHead

    def extend(
        self, cache: ModelCache, taps: Sequence[jax.Array], batch: Batch, overlay: ImageEmbeddings | None = None
    ) -> ModelCache:
        (x,), last = taps, jnp.asarray(cache.states[0])
        first, count, _, slot = jnp.asarray(batch.spans).T
        starts = jnp.where(count > 0, first, len(x))
        before = jnp.roll(x, 1, axis=0).at[starts].set(_carried(last, batch), mode="drop")
        joined = self._join(normalise(before, self.target_norm), batch, overlay)
        pool = self.attention.remember(joined, cache.kv[0], batch, rotation_of(self.rope, batch))
        last = last.at[jnp.where(count > 0, slot, len(last))].set(x[first + count - 1], mode="drop")
        return ModelCache({0: pool}, {0: last})

    def start_draft(self, cache: ModelCache, batch: Batch) -> tuple[jax.Array, ModelCache]:
        return normalise(_carried(jnp.asarray(cache.states[0]), batch), self.target_norm), cache

    def draft_step(
        self, cache: ModelCache, thought: jax.Array, batch: Batch, depth: jax.Array
    ) -> tuple[jax.Array, jax.Array, ModelCache]:
        x, pool = self.attention(self._join(thought, batch), cache.kv[0], batch, rotation_of(self.rope, batch))
        x = self.feed_forward(x, batch.rows)
        return self.head(x, batch.rows), normalise(x, self.head.norm), ModelCache({0: pool}, cache.states)

    def _join(self, h: jax.Array, batch: Batch, overlay: ImageEmbeddings | None = None) -> jax.Array:
        """h [T, D] -> join([norm(embedding); norm(h)]), for each stream of h"""
        e, (e_norm, h_norm) = embed(self.embedding, batch.tokens, batch.rows), self.input_norms
        e, streams = normalise(e if overlay is None else overlay.over(e), e_norm), h.shape[1] // e.shape[1]
        h = normalise_streams(h, h_norm, streams, batch.rows.backend)
        parts = jnp.repeat(e, streams, axis=0), h.reshape(-1, e.shape[1])
        return project(jnp.hstack(parts), NO_NORM, [self.join], batch.rows.repeated(streams))[0].reshape(h.shape)


def _carried(last: jax.Array, batch: Batch) -> jax.Array:
    """[S, D]: the residual of the token before each span, which is 0 at the start of a sequence."""
    _, _, position, slot = jnp.asarray(batch.spans).T
    return jnp.where(position[:, None] > 0, last[jnp.maximum(slot, ~slot)], 0)


def cache_shapes(config: Config, pages: int, slots: int, types: tuple[str, str]) -> ModelCache:
    last = jax.ShapeDtypeStruct((slots, config.residual_width), jnp.float32)
    return ModelCache({0: pool_of(config, config.layers, pages, types)}, {0: last})


def has_block(header: Header, config: Config) -> bool:
    """A file may declare the block and lack it."""
    declared = config.draft_blocks > 0 and config.delta is not None
    return declared and f"blk.{config.layers}.nextn.eh_proj.weight" in header.tensors


def tensors(header: Header, config: Config, sidecar: bool) -> list[Tensor]:
    """The block, and what a sidecar has in place of the target's embedding and head."""
    names = [name for name in header.tensors if name.startswith(f"blk.{config.layers}.")]
    if sidecar:
        names += [f"{usual}.weight" for own, usual in _ends(config) if f"{own}.weight" not in names]
    return [header.tensors[name] for name in names if name in header.tensors]


def load(source: WeightLoader, target: Params) -> Mtp:
    c, prefix = source.config, f"blk.{source.config.layers}"
    table, norm, output = (next((name for name in names if f"{name}.weight" in source), "") for names in _ends(c))
    attention, feed_forward = (qwen4exp if c.streams else qwen35).load_blocks(source, prefix)
    logits = source.dense(output, c.vocab_size, c.width) if output else target.head.output
    if c.streams:
        head: LMHead = load_stream_head(source, f"{prefix}.nextn.hc_head", c.streams, logits)
    else:
        head = LMHead(source.norm(norm, c.width) if norm else target.head.norm, logits)
    return Mtp(
        embedding=source.matrix(f"{table}.weight", c.vocab_size, c.width) if table else target.embedding,
        rope=target.rope,
        target_norm=target.head.norm,
        input_norms=(
            source.norm(f"{prefix}.nextn.enorm", c.width),
            source.norm(f"{prefix}.nextn.hnorm", c.residual_width),
        ),
        join=source.dense(f"{prefix}.nextn.eh_proj", c.width, 2 * c.width),
        attention=attention,
        feed_forward=feed_forward,
        head=head,
    )


def _ends(config: Config) -> list[tuple[str, str]]:
    """The embedding, the last norm and the head: their names in the block, and the names that stand in for them."""
    names = {"embed_tokens": "token_embd", "shared_head_norm": "output_norm", "shared_head_head": "output"}
    return [(f"blk.{config.layers}.nextn.{own}", usual) for own, usual in names.items()]
