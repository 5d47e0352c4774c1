"""What DFlash2 adds to DFlash: convolutions around each sublayer, and a selector that ties each draft to the last."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.draft.dflash_sizes import DFlash2Sizes
from jinfer.models.layers.attention import Attention
from jinfer.models.layers.mlp import MLP
from jinfer.models.tensors import TensorScope
from jinfer.ops.batch import Batch, BatchRows
from jinfer.ops.embed import embed
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project, project_gated
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix, rms_norm
from jinfer.ops.rope import Rotation
from jinfer.ops.sample import best


class Convolutions(struct.PyTreeNode):
    """Two causal convolutions, before and after a sublayer. Their weights are a base and a part that varies by row."""

    base: jax.Array  # [2, K, D]
    projection: Linear  # D -> [2, K, groups]

    def before(self, x: jax.Array, norm: RMSNorm, offsets: jax.Array, rows: BatchRows) -> tuple[jax.Array, jax.Array]:
        """Gives the sublayer's input for x [T, D], and the dynamic weights [T, K, groups] for `after`."""
        (dynamic,) = project(x, norm, [self.projection], rows)
        dynamic = dynamic.reshape(len(x), *self.base.shape[:2], -1)
        return _convolve(rms_norm(x, norm), self.base[0], dynamic[:, 0], offsets), dynamic[:, 1]

    def after(self, y: jax.Array, output: Linear, dynamic: jax.Array, offsets: jax.Array, rows: BatchRows) -> jax.Array:
        """Applies the sublayer's `output` projection to y, and convolves the result."""
        (projected,) = project(y, NO_NORM, [output], rows)
        return _convolve(projected, self.base[1], dynamic, offsets)


def _convolve(y: jax.Array, base: jax.Array, dynamic: jax.Array, offsets: jax.Array) -> jax.Array:
    """Convolves each row with the rows before it in its span, which `offsets` [T] counts."""
    groups = y.reshape(len(y), dynamic.shape[-1], -1)
    total = jnp.zeros(())
    for back in range(len(base)):
        earlier = jnp.where(offsets[:, None, None] >= back, jnp.roll(groups, back, axis=0), 0)
        total += (base[back].reshape(groups.shape[1:]) + dynamic[:, back, :, None]) * earlier
    return total.reshape(y.shape)


def convolved_layer(
    sublayers: tuple[Attention, MLP],
    convolutions: tuple[Convolutions, Convolutions],
    x: jax.Array,
    cache: KVCache,
    batch: Batch,
    rotation: Rotation,
    offsets: jax.Array,
) -> tuple[jax.Array, KVCache]:
    """Computes x + after(sublayer(before(norm(x)))) for x [T, D], with each sublayer in turn."""
    attention, mlp = sublayers
    around_attention, around_mlp = convolutions
    rows = batch.rows
    with jax.named_scope("Attention"):
        y, dynamic = around_attention.before(x, attention.norm, offsets, rows)
        y, cache = attention.replace(norm=NO_NORM).mix(y, cache, batch, rotation)
        x += around_attention.after(y, attention.output, dynamic, offsets, rows)
    with jax.named_scope("MLP"):
        y, dynamic = around_mlp.before(x, mlp.norm, offsets, rows)
        y = project_gated(y, NO_NORM, mlp.gate, mlp.up, rows)
        return x + around_mlp.after(y, mlp.down, dynamic, offsets, rows), cache


class Selector(struct.PyTreeNode):
    """Scores the likeliest candidates for a draft token again, by how well each follows the token before."""

    hidden: Linear  # D -> rank
    predecessors: WeightMatrix  # [V, rank]
    successors: WeightMatrix
    candidates: int = struct.field(pytree_node=False)

    def __call__(
        self, logits: jax.Array, token_ids: jax.Array | None, h: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        """Gives scores and their tokens, [S, k], for the logits [S, outputs] of `token_ids` and h [S, rank]."""
        values, tokens = jax.vmap(lambda row: best(row, self.candidates))(logits)
        if token_ids is not None:
            tokens = token_ids[tokens]
        link = embed(self.predecessors, batch.tokens, batch.rows) * h
        candidate_rows = BatchRows(batch.rows.count * self.candidates, batch.rows.backend)
        codes = embed(self.successors, tokens.ravel(), candidate_rows)
        return values + (codes.reshape(*tokens.shape, -1) * link[:, None]).sum(axis=-1), tokens


def convolution_tensors(scope: TensorScope, sizes: DFlash2Sizes) -> Convolutions:
    width = scope.config.width
    base = scope.floats("base", 2, sizes.kernel, width)
    return Convolutions(base, scope.linear("proj", 2 * sizes.kernel * width // sizes.group, width))


def selector_tensors(scope: TensorScope, sizes: DFlash2Sizes) -> Selector:
    return Selector(
        hidden=scope.linear("selector_hidden", sizes.rank, scope.config.width),
        predecessors=scope.matrix("selector_predecessor.weight", scope.config.vocab_size, sizes.rank),
        successors=scope.matrix("selector_successor.weight", scope.config.vocab_size, sizes.rank),
        candidates=sizes.candidates,
    )
