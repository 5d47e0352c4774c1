"""The Pallas back end. An op runs on its kernel if that has passed its check, and otherwise on the reference."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.backends.base import ReferenceBackend
from jinfer.backends.pallas import self_check
from jinfer.backends.pallas.catalogue import Kernel, exists, is_quantized, kernels_for
from jinfer.ops import op_spec
from jinfer.ops.attention import AttentionMask, count_heads
from jinfer.ops.batch import Array, Batch, BatchRows
from jinfer.ops.delta import DeltaNetState, DeltaRule
from jinfer.ops.embed import nan_outside
from jinfer.ops.kv_cache import IndexerCache, KVCache
from jinfer.ops.linear import layer_by_layer, multiply
from jinfer.ops.matrix import Linear, QKNorms, RMSNorm, WeightMatrix
from jinfer.ops.moe import Experts
from jinfer.ops.op_spec import OpSpec
from jinfer.ops.rope import Rotation
from jinfer.weights.formats import Format
from pallas_kernels.target import Target, ceil_div

log = logging.getLogger(__name__)

PALLAS = "pallas"
INTERPRET = "interpret"  # the same kernels, run by an interpreter on any device


@dataclasses.dataclass(frozen=True, kw_only=True)
class PallasBackend(ReferenceBackend):
    """The Pallas kernels for one kind of GPU."""

    target: Target
    proven: frozenset[Kernel] | None = None  # the kernels that may run; None allows all

    has_prefill_kernels = True

    @property
    def name(self) -> str:
        return INTERPRET if self.target.interpret else PALLAS

    def runs(self, kernel: Kernel) -> bool:
        return exists(kernel) and (self.proven is None or kernel in self.proven)

    def supports(self, op: OpSpec) -> bool:
        kernels = kernels_for(op)
        return bool(kernels) and self.runs(kernels[0])

    def checked(self, ops: Sequence[OpSpec], device: Any = None) -> Self:
        kernels = [kernel for op in ops for kernel in kernels_for(op)]
        backend = dataclasses.replace(self, proven=self_check.prove(kernels, self.name, self.target, device))
        for op in filter(backend.supports, ops):
            uses_tensor_cores = any(kernel.tensor_cores and backend.runs(kernel) for kernel in kernels_for(op))
            log.info("%s: %s", op, "Pallas, with tensor cores" if uses_tensor_cores else "Pallas")
        return backend

    def to_json(self) -> dict[str, Any]:
        proven = None if self.proven is None else sorted(map(str, self.proven))
        return {"name": self.name, "target": dataclasses.asdict(self.target), "proven": proven}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], threads: int) -> Self:
        proven = None if fields["proven"] is None else frozenset(map(Kernel.named, fields["proven"]))
        return cls(target=Target(**fields["target"]), proven=proven, threads=threads)

    def stored_shape(self, format: Format, shape: tuple[int, int], offset: int = 0) -> tuple[int, ...]:
        if not self.supports(op_spec.matmul(format)):
            return super().stored_shape(format, shape, offset)
        from pallas_kernels.tiling import tiled_shape

        return tiled_shape(format.name, *shape)

    def attention_bytes(self, decoding_rows: int, prefill_rows: int, head_size: int) -> int:
        """Counts a partial softmax for each part or section, and for up to eight heads that share their keys."""
        parts = self.target.attention_parts
        slots = max(decoding_rows * parts, prefill_rows * ceil_div(parts, self.target.attention_section))
        return 4 * slots * 8 * (head_size + 2)

    def place(
        self, data: np.ndarray, format: Format, shape: tuple[int, int], offset: int = 0, device: Any = None
    ) -> WeightMatrix:
        if not self.supports(op_spec.matmul(format)):
            return super().place(data, format, shape, offset, device)
        from jinfer.backends.pallas.upload import upload

        rows, columns = shape
        return WeightMatrix(upload(data[offset:].reshape(rows, -1), format.name, columns, device), format, shape)

    def embed_rows(self, table: WeightMatrix, ids: Array, rows: BatchRows) -> jax.Array:
        from pallas_kernels.dequantize import dequantize_rows

        if not is_tiled(table):
            return super().embed_rows(table, ids, rows)
        from jinfer.backends.pallas.matmul import as_tiled

        inside = jnp.clip(ids, 0, table.shape[0] - 1)
        return nan_outside(table, ids, dequantize_rows(as_tiled(table), inside, self.target))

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
        from jinfer.backends.pallas.matmul import DenseMatmuls, as_projection

        matmuls = DenseMatmuls(x, norm, rows)
        if all(is_tiled(layer.weight) for layer in layers):
            projections = [as_projection(layer, None, residual) for layer in layers]
            if gated:
                gate, up = projections
                return [matmuls.multiply_gated(gate, up, may_quantize=_reads_bytes(next_layer))]
            return matmuls.multiply(projections)

        def apply(layer: Linear, gate: jax.Array | None, residual: jax.Array | None) -> jax.Array:
            if is_tiled(layer.weight):
                return matmuls.multiply([as_projection(layer, gate, residual)])[0]
            return multiply(x, norm, layer, gate, residual)

        return layer_by_layer(apply, layers, gated, residual)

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
        op = _attention_spec(cache, heads // cache.kv_heads)
        has_kernel = self._can_store(cache) if q is None else self.supports(op)
        if not has_kernel:
            return super().attention(q, k, v, norms, rotation, cache, batch, gated, mask, chosen)
        from jinfer.backends.pallas import attention

        queries, cache = attention.store([q, k, v], norms, rotation, cache, batch, heads)
        if q is None:
            return None, cache
        tensor_cores = self.runs(Kernel(op, tensor_cores=True))
        return attention.attend(queries, q if gated else None, cache, batch, mask, chosen, tensor_cores), cache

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
        key_type = "f16" if index.keys.dtype == jnp.float16 else "f32"
        if not self.supports(op_spec.indexer(index.size, index.group, key_type)):
            return super().indexer(q, k, norms, rotation, index, batch, most)
        from jinfer.backends.pallas.indexer import index_and_choose

        return index_and_choose(q, k, norms, rotation, index, batch, most)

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
        if not self.supports(op_spec.delta(states.matrices.shape[-1], len(rule.convolution))):
            return super().delta_net(mixed, gate, beta, alpha, rule, states, batch)
        from pallas_kernels import delta_net

        norm = rule.norm
        weights = delta_net.DeltaWeights(
            rule.convolution, rule.decay, rule.alpha_bias, norm.weight, norm.epsilon, rule.key_heads, rule.sigmoid_gate
        )
        inputs = [mixed, gate, beta, alpha]
        stored = [states.windows, states.matrices]
        is_decoding = batch.rows.decoding is None
        layout = "bytes" if _reads_bytes(next_layer) else "floats"
        out, stored = delta_net.delta_net(
            inputs, weights, stored, batch.spans, batch.locations(), is_decoding, layout, self.target
        )
        return out, DeltaNetState(*stored)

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
        if not (self.supports(op_spec.EXPERTS) and all(is_tiled(each.weights) for each in experts.projections)):
            return super().moe(x, norm, router, experts, shared, shared_logit, rows, adds_input)
        from jinfer.backends.pallas.experts import run_experts

        return run_experts(x, norm, router, experts, shared, shared_logit, rows, adds_input)

    def dot_streams(self, a: jax.Array, b: jax.Array, streams: int, rows: BatchRows) -> jax.Array:
        if not self.supports(op_spec.STREAMS):
            return super().dot_streams(a, b, streams, rows)
        from pallas_kernels.hyper_connections import dot_in_streams

        return dot_in_streams(a, b, streams, self.target)

    def vision_attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, heads: int, angles: jax.Array | None, rows: BatchRows
    ) -> jax.Array:
        if not self.supports(op_spec.vision_attention(q.shape[1] // heads)):
            return super().vision_attention(q, k, v, heads, angles, rows)
        from jinfer.backends.pallas.patches import attend_padded

        return attend_padded(q, k, v, heads, angles, rows)

    def _can_store(self, cache: KVCache) -> bool:
        """The store is checked with each attention kernel for such a KV cache, whatever its group of heads."""
        groups = {int(op.details[1]) for op, _ in self.proven or () if op.operation == "attention"}
        return any(self.supports(_attention_spec(cache, group)) for group in groups | {1})


def is_tiled(matrix: WeightMatrix) -> bool:
    """Tells whether `place` has laid a matrix out for the kernels."""
    return matrix.data.ndim == 2


def _reads_bytes(layer: Linear | None) -> bool:
    """Tells whether a layer's kernels take an input that is rounded to 8 bits, and that needs no padding."""
    from pallas_kernels.formats.format import UNIT

    if layer is None or not is_tiled(layer.weight):
        return False
    return is_quantized(layer.weight.format.name) and layer.weight.shape[1] % UNIT == 0


def _attention_spec(cache: KVCache, group: int) -> OpSpec:
    chosen_tokens = cache.index.group if cache.index else 0
    return op_spec.attention(cache.head_size, group, (cache.keys.type, cache.values.type), chosen_tokens)
