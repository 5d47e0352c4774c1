"""A residual of M parallel streams, X [T, M * D]. Each block reads a gated blend of them, and adds its result to each.

There are no other norms before the blocks, or before the head.
"""

from typing import Any

import jax
from flax import struct

from jinfer.models.config import HyperSizes
from jinfer.models.layers.dense import LMHead
from jinfer.models.layers.moe import MoE
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import Batch, BatchRows
from jinfer.ops.hyper_connections import add_to_streams, blend_streams, open_streams, scaled_silu
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.ops.rope import Rotation


class HyperGates(struct.PyTreeNode):
    norm: RMSNorm
    down: Linear
    up: Linear
    inject: jax.Array | None  # [M, M * D]; the head, which only reads, has none
    streams: int = struct.field(pytree_node=False)

    def read(self, x: jax.Array, rows: BatchRows) -> tuple[jax.Array, Any]:
        """X -> u = mean(sigmoid(up(silu(down(Y) / M))) * Y) [T, D], and the shares 2 sigmoid(inject(Y) / M) [T, M].

        Y is X with each stream normalised.
        """
        y, shares = open_streams(x, self.norm, self.inject, self.streams, rows)
        (low,) = project(y, NO_NORM, [self.down], rows)
        (gates,) = project(scaled_silu(low, 1 / self.streams, rows), NO_NORM, [self.up], rows)
        return blend_streams(y, gates, self.streams, rows), shares


class HyperMixer(struct.PyTreeNode):
    gates: HyperGates
    block: Any  # attention or a delta net, with no norm of its own

    def __call__(self, x: jax.Array, memory: Any, batch: Batch, rotation: Rotation) -> tuple[Any, ...]:
        """X -> X + shares * block(u)"""
        u, shares = self.gates.read(x, batch.rows)
        mixed, *left = self.block.mix(u, memory, batch, rotation)
        (result,) = project(mixed, NO_NORM, [self.block.output], batch.rows)
        return add_to_streams(x, shares, result, batch.rows), *left

    def remember(self, x: jax.Array, pool: KVCache, batch: Batch, rotation: Rotation) -> Any:
        return self.block.remember(self.gates.read(x, batch.rows)[0], pool, batch, rotation)

    @property
    def rule(self) -> Any:
        return self.block.rule


class HyperMoE(struct.PyTreeNode):
    gates: HyperGates
    block: MoE

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """X -> X + shares * block(u)"""
        u, shares = self.gates.read(x, rows)
        return add_to_streams(x, shares, self.block.mix(u, rows), rows)


class HyperHead(LMHead):
    gates: HyperGates

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """X -> logits [T, V]"""
        return super().__call__(self.gates.read(x, rows)[0], rows)


def load_gates(source: WeightLoader, name: str, sizes: HyperSizes, writes: bool = True) -> HyperGates:
    count, rank, width = sizes.count, sizes.rank, source.config.residual_width
    if f"{name}_down_inject.weight" in source:
        fused = f"{name}_down_inject.weight", rank + count, width
        down = Linear(source.matrix(*fused, rows=range(rank)))
        inject: jax.Array | None = source.few_rows(*fused, rows=range(rank, rank + count))
    else:
        down = source.dense(f"{name}_down", rank, width)
        inject = source.few_rows(f"{name}_inject.weight", count, width) if writes else None
    return HyperGates(source.norm(f"{name}_norm", width), down, source.dense(f"{name}_up", width, rank), inject, count)


def load_stream_head(source: WeightLoader, name: str, sizes: HyperSizes, output: Linear) -> HyperHead:
    return HyperHead(NO_NORM, output, load_gates(source, name, sizes, writes=False))
