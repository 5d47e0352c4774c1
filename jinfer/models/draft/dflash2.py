"""What DFlash2 adds to DFlash: convolutions around each block, and a selector that ties a draft to the one before."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.models.draft.dflash_sizes import SecondGeneration
from jinfer.models.layers.dense import MLP, Attention
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import Batch, BatchRows
from jinfer.ops.embed import embed
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project, project_gated
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix, normalise
from jinfer.ops.rope import Rotation
from jinfer.ops.sample import best


class Convolutions(struct.PyTreeNode):
    """Two causal convolutions, before and after a block. Their weights are a base and a part that varies by row."""

    base: jax.Array  # [2, K, D]
    projection: Linear  # D -> [2, K, groups]

    def before(self, x: jax.Array, norm: RMSNorm, ages: jax.Array, rows: BatchRows) -> tuple[jax.Array, jax.Array]:
        """x [T, D] -> the block's input, and the varying weights [T, K, groups] for `after`."""
        varying = project(x, norm, [self.projection], rows)[0].reshape(len(x), *self.base.shape[:2], -1)
        return _convolve(normalise(x, norm), self.base[0], varying[:, 0], ages), varying[:, 1]

    def after(self, y: jax.Array, output: Linear, varying: jax.Array, ages: jax.Array, rows: BatchRows) -> jax.Array:
        return _convolve(project(y, NO_NORM, [output], rows)[0], self.base[1], varying, ages)


def _convolve(y: jax.Array, base: jax.Array, varying: jax.Array, ages: jax.Array) -> jax.Array:
    """`ages` [T] counts the rows before each row in its span, which are the only ones that it reads."""
    groups, total = y.reshape(len(y), varying.shape[-1], -1), jnp.zeros(())
    for back in range(len(base)):
        earlier = jnp.where(ages[:, None, None] >= back, jnp.roll(groups, back, axis=0), 0)
        total += (base[back].reshape(groups.shape[1:]) + varying[:, back, :, None]) * earlier
    return total.reshape(y.shape)


def convolved_layer(
    blocks: tuple[Attention, MLP],
    convolutions: tuple[Convolutions, Convolutions],
    x: jax.Array,
    pool: KVCache,
    batch: Batch,
    rotation: Rotation,
    ages: jax.Array,
) -> tuple[jax.Array, KVCache]:
    """x [T, D] -> x + after(block(before(norm(x)))), for each block in turn."""
    (attention, w), (first, second), rows = blocks, convolutions, batch.rows
    y, varying = first.before(x, attention.norm, ages, rows)
    y, pool = attention.replace(norm=NO_NORM).mix(y, pool, batch, rotation)
    x += first.after(y, attention.output, varying, ages, rows)
    y, varying = second.before(x, w.norm, ages, rows)
    return x + second.after(project_gated(y, NO_NORM, w.gate, w.up, rows), w.down, varying, ages, rows), pool


class Selector(struct.PyTreeNode):
    hidden: Linear  # D -> rank
    predecessors: WeightMatrix  # [V, rank]
    successors: WeightMatrix
    candidates: int = struct.field(pytree_node=False)

    def __call__(
        self, logits: jax.Array, ids: jax.Array | None, h: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        """logits [S, outputs], whose tokens are `ids`, and hidden(h) [S, rank] -> scores and their tokens, [S, k]."""
        values, tokens = jax.vmap(lambda row: best(row, self.candidates))(logits)
        tokens = tokens if ids is None else ids[tokens]
        link = embed(self.predecessors, batch.tokens, batch.rows) * h
        codes = embed(
            self.successors, tokens.ravel(), BatchRows(batch.rows.count * self.candidates, batch.rows.backend)
        )
        return values + (codes.reshape(*tokens.shape, -1) * link[:, None]).sum(axis=-1), tokens


def load_convolutions(source: WeightLoader, name: str, sizes: SecondGeneration) -> Convolutions:
    width = source.config.width
    base = source.array(source.values(f"{name}_base", 2, sizes.kernel, width))
    return Convolutions(base, source.dense(f"{name}_proj", 2 * sizes.kernel * width // sizes.group, width))


def load_selector(source: WeightLoader, sizes: SecondGeneration) -> Selector:
    return Selector(
        hidden=source.dense("selector_hidden", sizes.rank, source.config.width),
        predecessors=source.matrix("selector_predecessor.weight", source.config.vocab_size, sizes.rank),
        successors=source.matrix("selector_successor.weight", source.config.vocab_size, sizes.rank),
        candidates=sizes.candidates,
    )
