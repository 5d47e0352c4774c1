"""Hyper-connections: the residual is M parallel streams, X [T, M * D].

Each sublayer reads a gated blend of the streams, and adds its result to each. There is no other norm before a sublayer,
or before the LM head.
"""

from dataclasses import dataclass
from typing import Any

import jax
from flax import struct

from jinfer.models.config import HyperSizes
from jinfer.models.layers.base import CacheSize, KVTypes, MixerSpec, SublayerSpec
from jinfer.models.layers.lm_head import LMHead, LMHeadSpec
from jinfer.models.layers.moe import MoE, MoESpec
from jinfer.models.layers.rope import RopeSpec
from jinfer.models.tensors import TensorScope
from jinfer.ops.batch import Batch, BatchRows
from jinfer.ops.hyper_connections import add_to_streams, blend_streams, open_streams, scaled_silu
from jinfer.ops.kv_cache import KVCache
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.ops.op_spec import STREAMS, OpSpec
from jinfer.ops.rope import Rotation


class HyperGates(struct.PyTreeNode):
    """The gates through which a sublayer reads the residual streams and writes to them."""

    norm: RMSNorm
    down: Linear
    up: Linear
    inject: jax.Array | None  # [M, M * D]; the LM head only reads, and has none
    streams: int = struct.field(pytree_node=False)

    def read(self, x: jax.Array, rows: BatchRows) -> tuple[jax.Array, Any]:
        """Gives a sublayer's input u [T, D], and the share [T, M] of its result that each stream takes.

        With Y for X with each stream normalised, u = mean(sigmoid(up(silu(down(Y) / M))) * Y), and the shares are
        2 sigmoid(inject(Y) / M).
        """
        y, shares = open_streams(x, self.norm, self.inject, self.streams, rows)
        (low,) = project(y, NO_NORM, [self.down], rows)
        (gates,) = project(scaled_silu(low, 1 / self.streams, rows), NO_NORM, [self.up], rows)
        return blend_streams(y, gates, self.streams, rows), shares


class HyperMixer(struct.PyTreeNode):
    gates: HyperGates
    mixer: Any  # attention or a delta net, with no norm of its own

    def __call__(self, x: jax.Array, cache: Any, batch: Batch, rotation: Rotation | None) -> tuple[Any, ...]:
        """Computes X + shares * mixer(u)."""
        u, shares = self.gates.read(x, batch.rows)
        mixed, *cache_and_inputs = self.mixer.mix(u, cache, batch, rotation)
        (result,) = project(mixed, NO_NORM, [self.mixer.output], batch.rows)
        return add_to_streams(x, shares, result, batch.rows), *cache_and_inputs

    def store(self, x: jax.Array, cache: KVCache, batch: Batch, rotation: Rotation) -> KVCache:
        u, _ = self.gates.read(x, batch.rows)
        return self.mixer.store(u, cache, batch, rotation)

    @property
    def rule(self) -> Any:
        return self.mixer.rule


class HyperMoE(struct.PyTreeNode):
    gates: HyperGates
    moe: MoE

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Computes X + shares * moe(u)."""
        u, shares = self.gates.read(x, rows)
        return add_to_streams(x, shares, self.moe.mix(u, rows), rows)


class HyperHead(LMHead):
    gates: HyperGates

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Computes the logits [T, V] of X."""
        u, _ = self.gates.read(x, rows)
        return super().__call__(u, rows)


@dataclass(frozen=True)
class HyperMixerSpec(MixerSpec):
    """Describes a mixer inside hyper-connections."""

    sizes: HyperSizes
    mixer: MixerSpec

    def tensors(self, scope: TensorScope) -> HyperMixer:
        mixer = self.mixer.tensors(scope)
        return HyperMixer(_gate_tensors(scope.within("hc_attn_"), self.sizes), mixer)

    def cache_shapes(self, size: CacheSize) -> Any:
        return self.mixer.cache_shapes(size)

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        return [*self.mixer.ops(kv_types, devices), STREAMS]

    def rope_spec(self) -> RopeSpec | None:
        return self.mixer.rope_spec()


@dataclass(frozen=True)
class HyperMoESpec(SublayerSpec):
    """Describes a mixture of experts inside hyper-connections."""

    sizes: HyperSizes
    moe: MoESpec

    def tensors(self, scope: TensorScope) -> HyperMoE:
        return HyperMoE(_gate_tensors(scope.within("hc_ffn_"), self.sizes), self.moe.tensors(scope))

    def ops(self, kv_types: KVTypes, devices: int) -> list[OpSpec]:
        return [*self.moe.ops(kv_types, devices), STREAMS]


@dataclass(frozen=True)
class HyperHeadSpec(LMHeadSpec):
    """Describes an LM head that reads a blend of the streams."""

    sizes: HyperSizes
    prefix: str = "output_hc_"  # of its gates' tensors

    def tensors(self, scope: TensorScope, output: Linear) -> HyperHead:
        return HyperHead(NO_NORM, output, _gate_tensors(scope.within(self.prefix), self.sizes, writes=False))

    def ops(self) -> list[OpSpec]:
        return [STREAMS]


def _gate_tensors(scope: TensorScope, sizes: HyperSizes, writes: bool = True) -> HyperGates:
    """Describes the gates. `inject` has too few rows for a matmul's tiles, so it is loaded in F32."""
    width = sizes.count * scope.config.width
    if "down_inject.weight" in scope:
        rows = sizes.rank + sizes.count
        down = Linear(scope.matrix("down_inject.weight", rows, width, rows=range(sizes.rank)))
        inject = scope.floats("down_inject.weight", rows, width, rows=range(sizes.rank, rows))
    else:
        down = scope.linear("down", sizes.rank, width)
        inject = scope.floats("inject.weight", sizes.count, width) if writes else None
    return HyperGates(scope.norm("norm", width), down, scope.linear("up", width, sizes.rank), inject, sizes.count)
