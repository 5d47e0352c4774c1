"""The multi-token prediction (MTP) block: one more layer, on a token and the hidden state of the token before.

Where the residual is M streams, so is that hidden state, and D stands for M * D.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.decoder import ModelCache, run_sublayer
from jinfer.models.layers.attention import Attention
from jinfer.models.layers.base import CacheSize
from jinfer.models.layers.hyper_connections import HyperHeadSpec, HyperMixer, HyperMoE
from jinfer.models.layers.lm_head import LMHead
from jinfer.models.layers.mlp import MLP
from jinfer.models.layers.moe import MoE
from jinfer.models.layers.rope import read_rope
from jinfer.models.loader import WeightLoader
from jinfer.models.sharding import by_vocabulary
from jinfer.models.specs import ModelSpec, NetworkSpec
from jinfer.ops.batch import Batch, ImageEmbeddings
from jinfer.ops.embed import embed
from jinfer.ops.hyper_connections import rms_norm_streams
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix, rms_norm
from jinfer.ops.rope import Rope, rotation_of
from jinfer.options.model import ModelOptions


class Mtp(struct.PyTreeNode):
    """A `DraftHead`. Its cache has the target's residual at each sequence's last token. A draft's state is h [S, D]."""

    embedding: WeightMatrix
    rope: Rope
    target_norm: RMSNorm  # h is the target's last residual after this
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    input_projection: Linear
    attention: Attention | HyperMixer
    feed_forward: MLP | MoE | HyperMoE
    head: LMHead

    def extend(
        self, cache: ModelCache, taps: Sequence[jax.Array], batch: Batch, images: ImageEmbeddings | None = None
    ) -> ModelCache:
        (x,) = taps
        last = jnp.asarray(cache.states[0])
        has_rows = batch.row_counts > 0
        # An empty span gets an index out of bounds, so that its update is dropped.
        starts = jnp.where(has_rows, batch.first_rows, len(x))
        previous = jnp.roll(x, 1, axis=0).at[starts].set(_previous_residuals(last, batch), mode="drop")
        inputs = self._project_inputs(rms_norm(previous, self.target_norm), batch, images)
        kv = self.attention.store(inputs, cache.kv[0], batch, rotation_of(self.rope, batch))
        slots = jnp.where(has_rows, batch.state_slots, len(last))
        last = last.at[slots].set(x[batch.first_rows + batch.row_counts - 1], mode="drop")
        return ModelCache({0: kv}, {0: last})

    def start_draft(self, cache: ModelCache, batch: Batch) -> tuple[jax.Array, ModelCache]:
        previous = _previous_residuals(jnp.asarray(cache.states[0]), batch)
        return rms_norm(previous, self.target_norm), cache

    def draft_step(
        self, cache: ModelCache, state: jax.Array, batch: Batch, depth: jax.Array
    ) -> tuple[jax.Array, jax.Array, ModelCache]:
        x = self._project_inputs(state, batch)
        x, kv = run_sublayer(self.attention, x, cache.kv[0], batch, rotation_of(self.rope, batch))
        x = run_sublayer(self.feed_forward, x, batch.rows)
        return self.head(x, batch.rows), rms_norm(x, self.head.norm), ModelCache({0: kv}, cache.states)

    def _project_inputs(self, h: jax.Array, batch: Batch, images: ImageEmbeddings | None = None) -> jax.Array:
        """Computes input_projection([norm(embedding); norm(h)]) for each stream of h [T, D]."""
        embeddings = embed(self.embedding, batch.tokens, batch.rows)
        if images is not None:
            embeddings = images.over(embeddings)
        embeddings = rms_norm(embeddings, self.embedding_norm)
        width = embeddings.shape[1]
        streams = h.shape[1] // width
        h = rms_norm_streams(h, self.hidden_norm, streams, batch.rows)
        inputs = jnp.hstack([jnp.repeat(embeddings, streams, axis=0), h.reshape(-1, width)])
        (projected,) = project(inputs, NO_NORM, [self.input_projection], batch.rows.repeated(streams))
        return projected.reshape(h.shape)


def _previous_residuals(last: jax.Array, batch: Batch) -> jax.Array:
    """Gives the residual [S, D] of the token before each span, which is 0 at the start of a sequence."""
    has_previous = batch.start_positions > 0
    return jnp.where(has_previous[:, None], last[batch.state_slots], 0)


@dataclass(frozen=True, eq=False)
class MtpSpec(NetworkSpec):
    """Describes the MTP block of a `source` file, which is the `target` model's own or a sidecar."""

    source: ModelSpec
    target: ModelSpec

    @classmethod
    def of(cls, source: ModelSpec, target: ModelSpec) -> "MtpSpec":
        assert source.mtp_layer
        return cls(source.header, source.config, (source.mtp_layer,), source, target)

    def tensors(self) -> Mtp:
        """Gives the block's weights. It borrows the target's embedding and head unless its file has others."""
        config = self.config
        (layer,) = self.layers
        block = self.scope.within(f"blk.{config.layers}.")
        attention = layer.mixer.tensors(block)
        feed_forward = layer.feed_forward.tensors(block)
        embedding = self.target.embedding_tensor()
        name = self._find("embed_tokens", in_sidecar="token_embd")
        if name:
            sharding = by_vocabulary(config.vocab_size)
            embedding = self.scope.matrix(f"{name}.weight", config.vocab_size, config.width, sharding=sharding)
        no_rope: Any = None
        weights = Mtp(
            embedding=embedding,
            rope=no_rope,
            target_norm=self.target.head_tensors().norm,
            embedding_norm=block.norm("nextn.enorm", config.width),
            hidden_norm=block.norm("nextn.hnorm", config.residual_width),
            input_projection=block.linear("nextn.eh_proj", config.width, 2 * config.width),
            attention=attention,
            feed_forward=feed_forward,
            head=self._head_tensors(),
        )
        block.refuse_unused(weights, self.source.ignored)
        return weights

    def prepare(self, loader: WeightLoader, options: ModelOptions) -> Mtp:
        rope = read_rope(self.target.header, self.target.config)  # the target's, with any --override-kv
        return self.tensors().replace(rope=rope.load(self.target.scope, loader, options))

    def cache_shapes(self, size: CacheSize) -> ModelCache:
        last = jax.ShapeDtypeStruct((size.slots, self.config.residual_width), jnp.float32)
        return ModelCache(super().cache_shapes(size).kv, {0: last})

    def _head_tensors(self) -> LMHead:
        config = self.config
        borrowed = self.target.head_tensors()
        output = borrowed.output
        name = self._find("shared_head_head", in_sidecar="output")
        if name:
            output = self.scope.linear(name, config.vocab_size, config.width, by_vocabulary(config.vocab_size))
        if config.streams:
            return HyperHeadSpec(config.streams, f"blk.{config.layers}.nextn.hc_head_").tensors(self.scope, output)
        name = self._find("shared_head_norm", in_sidecar="output_norm")
        return LMHead(self.scope.norm(name, config.width) if name else borrowed.norm, output)

    def _find(self, in_block: str, in_sidecar: str) -> str | None:
        """Gives the name of the block's own copy of a weight, or else of a sidecar's, or None if there is neither."""
        in_block = f"blk.{self.config.layers}.nextn.{in_block}"
        if f"{in_block}.weight" in self.scope:
            return in_block
        if self.source is not self.target and f"{in_sidecar}.weight" in self.scope:
            return in_sidecar
        return None
