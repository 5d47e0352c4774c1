"""The CPU back end: each op is one call of a C++ kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.backends import cpu
from jinfer.backends.base import ReferenceBackend
from jinfer.ops import patches
from jinfer.ops.attention import AttentionMask, count_heads
from jinfer.ops.batch import Array, Batch, BatchRows
from jinfer.ops.delta import DeltaNetState, DeltaRule
from jinfer.ops.kv_cache import IndexerCache, KVCache
from jinfer.ops.matrix import Linear, QKNorms, RMSNorm, WeightMatrix
from jinfer.ops.moe import Experts
from jinfer.ops.ngrams import Convolution, Hashes, HostTable
from jinfer.ops.op_spec import OpSpec, matmul
from jinfer.ops.patches import Gelu, LayerNorm, Prologue
from jinfer.ops.rope import Rope, Rotation
from jinfer.ops.sample import SamplerState
from jinfer.options.engine import KV_TYPES
from jinfer.options.sampling import MAX_LOGPROBS
from jinfer.weights.formats import BY_NAME

_NO_PROLOGUE, _LAYER_NORM, _GELU, _EXACT_GELU = range(4)  # `Prologue` in vision/jobs.h


@dataclass(frozen=True, kw_only=True)
class CpuBackend(ReferenceBackend):
    """The kernels for one instruction set. Only a matrix in a format that they lack goes to the reference."""

    level: str  # one of `cpu.levels()`

    maps_weights = True
    has_free_padding = True

    @property
    def name(self) -> str:
        return self.level

    def supports(self, op: OpSpec) -> bool:
        return op.operation != "matmul" or cpu.has_format(BY_NAME[op.details[0]].id)

    def reserve(self, shapes: Any) -> Any:
        """Leaves the arrays untouched, so that their memory becomes resident only as it is used."""
        leaves, tree = jax.tree.flatten(shapes)
        return jax.tree.unflatten(tree, self._call("reserve", arrays=leaves)["arrays"])

    def take_row(self, arrays: Sequence[jax.Array], index: Array) -> list[jax.Array]:
        rows = [jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in arrays]
        return self._call("take_row", index=index, arrays=arrays, rows=rows)["rows"]

    def put_row(self, arrays: Sequence[jax.Array], index: Array, rows: Sequence[Array]) -> list[jax.Array]:
        return self._call("put_row", index=index, rows=rows, arrays=arrays)["arrays"]

    def embed_rows(self, table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array:
        if not self._can_read([table]):
            return super().embed_rows(table, ids, rows)
        out = _floats(len(ids), table.shape[1])
        return self._call("embed", count=rows.count, table=table.data, ids=ids, out=out, **_layouts([table]))["out"]

    def linear(
        self,
        x: jax.Array,
        norm: RMSNorm,
        layers: Sequence[Linear],
        rows: BatchRows,
        gated: bool,
        residual: jax.Array | None,
        next_layer: Linear | None = None,
    ) -> Sequence[jax.Array]:
        matrices = [layer.weight for layer in layers]
        if not self._can_read(matrices):
            return super().linear(x, norm, layers, rows, gated, residual)
        outs = [_floats(len(x), matrix.shape[0]) for matrix in matrices]
        return self._call(
            "linear",
            count=rows.count,
            x=x,
            norm=norm.weight,
            epsilon=norm.epsilon,
            weights=_weights(layers),
            gated=gated,
            residual=residual,
            outs=outs[:1] if gated else outs,
            **_layouts(matrices),
        )["outs"]

    def rotation_of(self, rope: Rope, batch: Batch) -> Rotation:
        results = self._call(
            "rotation",
            count=batch.rows.count,
            coordinates=batch.coordinates,
            axes=rope.axes,
            frequencies=rope.frequencies,
            magnitude=rope.magnitude,
            out=_floats(len(batch.tokens), 2, len(rope.frequencies)),
        )
        return Rotation(results["out"], rope.interleaved)

    def attention(
        self,
        q: jax.Array | None,
        k: jax.Array,
        v: jax.Array,
        norms: QKNorms,
        rotation: Rotation,
        cache: KVCache,
        batch: Batch,
        gated: bool,
        mask: AttentionMask,
        chosen: jax.Array | None,
    ) -> tuple[Any, KVCache]:
        heads = count_heads(q, cache.head_size, gated)
        results = self._call(
            "attention",
            q=q,
            k=k,
            v=v,
            heads=heads,
            head_size=cache.head_size,
            gated=gated,
            causal=mask.causal,
            window=mask.window,
            keys=cache.keys.data,
            key_scales=cache.keys.scales,
            key_type=KV_TYPES.index(cache.keys.type),
            values=cache.values.data,
            value_scales=cache.values.scales,
            value_type=KV_TYPES.index(cache.values.type),
            group=cache.index.group if cache.index else 0,
            chosen=chosen,
            out=None if q is None else _floats(len(q), heads * cache.head_size),
            **_paged_arguments(norms, rotation, batch),
        )
        keys = cache.keys.replace(data=results["keys"], scales=results["key_scales"])
        values = cache.values.replace(data=results["values"], scales=results["value_scales"])
        return results["out"], cache.replace(keys=keys, values=values)

    def indexer(
        self,
        q: jax.Array | None,
        k: jax.Array,
        norms: QKNorms,
        rotation: Rotation,
        index: IndexerCache,
        batch: Batch,
        most: int,
    ) -> tuple[Any, IndexerCache]:
        results = self._call(
            "indexer",
            q=q,
            k=k,
            keys=index.keys,
            parts=index.parts,
            halves=index.keys.dtype == jnp.float16,
            chosen=None if q is None else jax.ShapeDtypeStruct((len(q), most), jnp.int32),
            **_paged_arguments(norms, rotation, batch),
        )
        return results["chosen"], IndexerCache(results["keys"], results["parts"])

    def delta_net(
        self,
        mixed: jax.Array,
        gate: jax.Array | None,
        beta: jax.Array,
        alpha: jax.Array,
        rule: DeltaRule,
        states: DeltaNetState,
        batch: Batch,
        next_layer: Linear | None = None,
    ) -> tuple[Any, DeltaNetState]:
        results = self._call(
            "delta_net",
            mixed=mixed,
            gate=gate,
            beta=beta,
            alpha=alpha,
            convolution=rule.convolution,
            decay=rule.decay,
            alpha_bias=rule.alpha_bias,
            norm=rule.norm.weight,
            epsilon=rule.norm.epsilon,
            key_heads=rule.key_heads,
            sigmoid_gate=rule.sigmoid_gate,
            spans=batch.spans,
            windows=states.windows,
            matrices=states.matrices,
            out=None if gate is None else _floats(*gate.shape),
        )
        return results["out"], DeltaNetState(results["windows"], results["matrices"])

    def moe(
        self,
        x: jax.Array,
        norm: RMSNorm,
        router: jax.Array,
        experts: Experts,
        shared: jax.Array,
        shared_logit: jax.Array,
        rows: BatchRows,
        adds_input: bool,
    ) -> jax.Array:
        matrices = [each.weights for each in experts.projections]
        if not self._can_read(matrices):
            return super().moe(x, norm, router, experts, shared, shared_logit, rows, adds_input)
        layouts = _layouts(matrices) | {
            "rows": [each.rows for each in experts.projections],
            "first_rows": [each.first_row for each in experts.projections],
            "row_steps": [matrix.shape[0] // router.shape[1] for matrix in matrices],
        }
        return self._call(
            "experts",
            count=rows.count,
            x=x,
            norm=norm.weight,
            epsilon=norm.epsilon,
            router=router,
            used=experts.used,
            shared=shared,
            shared_logit=shared_logit,
            gate=experts.gate.weights.data,
            up=experts.up.weights.data,
            down=experts.down.weights.data,
            adds_input=adds_input,
            out=_floats(*x.shape),
            **layouts,
        )["out"]

    def open_streams(
        self, x: jax.Array, norm: RMSNorm, inject: jax.Array | None, streams: int, rows: BatchRows
    ) -> tuple[jax.Array, jax.Array | None]:
        results = self._call(
            "open_streams",
            count=rows.count,
            x=x,
            norm=norm.weight,
            epsilon=norm.epsilon,
            inject=inject,
            streams=streams,
            y=_floats(*x.shape),
            shares=None if inject is None else _floats(len(x), streams),
        )
        return results["y"], results["shares"]

    def scaled_silu(self, x: jax.Array, scale: float, rows: BatchRows) -> jax.Array:
        return self._call("scaled_silu", count=rows.count, x=x, scale=scale, out=_floats(*x.shape))["out"]

    def blend_streams(self, y: jax.Array, gates: jax.Array, streams: int, rows: BatchRows) -> jax.Array:
        out = _floats(len(y), y.shape[1] // streams)
        return self._call("blend_streams", count=rows.count, y=y, gates=gates, streams=streams, out=out)["out"]

    def add_to_streams(self, x: jax.Array, shares: jax.Array, result: jax.Array, rows: BatchRows) -> jax.Array:
        return self._call("add_to_streams", count=rows.count, x=x, shares=shares, result=result)["x"]

    def slide(self, window: jax.Array, x: Array, batch: Batch) -> jax.Array:
        return self._call("slide", window=window, x=x, spans=batch.spans, width=math.prod(window.shape[2:]))["window"]

    def embed_ngrams(
        self, table: WeightMatrix | HostTable, hashes: Hashes, last: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array]:
        if isinstance(table, HostTable):
            return super().embed_ngrams(table, hashes, last, batch)
        results = self._call(
            "embed_ngrams",
            tokens=batch.tokens,
            spans=batch.spans,
            last=last,
            table=table.data,
            multipliers=np.array(hashes.multipliers, np.uint64).view(np.uint32),
            moduli=np.array(hashes.moduli, np.int32),
            first_rows=np.array(hashes.offsets, np.int32),
            boundary=hashes.boundary,
            out=_floats(len(batch.tokens), len(hashes.moduli) * table.shape[1]),
            **_layouts([table]),
        )
        return results["out"], results["last"]

    def add_ngrams(
        self, x: jax.Array, keys: jax.Array, value: jax.Array, convolution: Convolution, window: jax.Array, batch: Batch
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        key_norm, query_norm, last_norm = convolution.norms
        results = self._call(
            "add_ngrams",
            x=x,
            keys=keys,
            value=value,
            convolution=convolution.weight,
            window=window,
            spans=batch.spans,
            key_norm=key_norm.weight,
            key_epsilon=key_norm.epsilon,
            query_norm=query_norm.weight,
            query_epsilon=query_norm.epsilon,
            last_norm=last_norm.weight,
            last_epsilon=last_norm.epsilon,
            normalised=_floats(*x.shape),
        )
        return results["x"], results["window"], results["normalised"]

    def vision_linear(
        self,
        x: jax.Array,
        prologue: Prologue,
        layers: Sequence[Linear],
        rows: BatchRows,
        residual: jax.Array | None = None,
    ) -> Sequence[jax.Array]:
        matrices = [layer.weight for layer in layers]
        if not self._can_read(matrices):
            return super().vision_linear(x, prologue, layers, rows, residual)
        return self._call(
            "vision_linear",
            count=rows.count,
            x=x,
            weights=_weights(layers),
            residual=residual,
            band=_floats(min(len(x), patches.BAND_ROWS), x.shape[1]),
            outs=[_floats(len(x), matrix.shape[0]) for matrix in matrices],
            **_prologue_arguments(prologue),
            **_layouts(matrices),
        )["outs"]

    def vision_attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, heads: int, angles: jax.Array | None, rows: BatchRows
    ) -> jax.Array:
        size = q.shape[1] // heads
        by_head = _floats(2, heads, len(q) + -len(q) % 8, size + -size % 8)  # for keys and values, in whole tiles
        return self._call(
            "vision_attention",
            count=rows.count,
            q=q,
            k=k,
            v=v,
            heads=heads,
            angles=angles,
            by_head=by_head,
            out=_floats(*q.shape),
        )["out"]

    @jax.named_scope("sample")
    def sample(
        self, logits: jax.Array, rows: Array, masks: Array, state: SamplerState, short: bool = False
    ) -> jax.Array:
        return self._call(
            "sample",
            logits=logits,
            rows=rows,
            masks=masks,
            settings=state.settings,
            biases=state.biases,
            breakers=state.breakers,
            history=state.history,
            tokens=jax.ShapeDtypeStruct((len(logits),), jnp.int32),
        )["tokens"]

    @jax.named_scope("logprobs")
    def logprobs(self, logits: jax.Array, tokens: Array) -> tuple[jax.Array, jax.Array]:
        shape = len(logits), 1 + min(MAX_LOGPROBS, logits.shape[1])
        listed = jax.ShapeDtypeStruct(shape, jnp.int32)
        results = self._call("logprobs", logits=logits, sampled=tokens, tokens=listed, values=_floats(*shape))
        return results["tokens"], results["values"]

    def _call(self, kernel: str, /, **arguments: Any) -> dict[str, Any]:
        return cpu.call(kernel, self.level, self.threads, **arguments)

    def _can_read(self, matrices: Sequence[WeightMatrix]) -> bool:
        return all(self.supports(matmul(matrix.format)) for matrix in matrices)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _weights(layers: Sequence[Linear]) -> list[jax.Array | None]:
    return [array for layer in layers for array in (layer.weight.data, layer.bias)]


def _layouts(matrices: Sequence[WeightMatrix]) -> dict[str, list[int]]:
    """Returns the attributes of `Layouts` in binding.h."""
    return {
        "offsets": [matrix.offset for matrix in matrices],
        "formats": [matrix.format.id for matrix in matrices],
        "rows": [matrix.shape[0] for matrix in matrices],
        "columns": [matrix.shape[1] for matrix in matrices],
    }


def _paged_arguments(norms: QKNorms, rotation: Rotation, batch: Batch) -> dict[str, Any]:
    """Returns the arguments that attention and the indexer share."""
    q_norm, k_norm = norms
    return {
        "q_norm": q_norm.weight,
        "q_epsilon": q_norm.epsilon,
        "k_norm": k_norm.weight,
        "k_epsilon": k_norm.epsilon,
        "rotation": rotation.table,
        "interleaved": rotation.interleaved,
        "spans": batch.spans,
        "pages": batch.pages,
    }


def _prologue_arguments(prologue: Prologue) -> dict[str, Any]:
    if isinstance(prologue, LayerNorm):
        return {
            "prologue": _LAYER_NORM,
            "norm_weight": prologue.weight,
            "norm_bias": prologue.bias,
            "epsilon": prologue.epsilon,
        }
    kind = _NO_PROLOGUE
    if isinstance(prologue, Gelu):
        kind = _EXACT_GELU if prologue.exact else _GELU
    return {"prologue": kind, "norm_weight": None, "norm_bias": None, "epsilon": 0}
