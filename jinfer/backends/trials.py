"""A small input for each Pallas kernel, on which it must match the reference. As a program, this tries those named."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jinfer.backends.base import ReferenceBackend
from jinfer.backends.isolation import Result, serve
from jinfer.backends.pallas.backend import PallasBackend
from jinfer.backends.pallas.catalogue import Kernel, is_quantized
from jinfer.backends.registry import choose_backend
from jinfer.ops.attention import AttentionMask, attend, store_kv
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch, BatchRows, Chunk, pack
from jinfer.ops.delta import DeltaNetState, DeltaRule, delta_net
from jinfer.ops.embed import embed
from jinfer.ops.hyper_connections import open_streams
from jinfer.ops.indexer import choose_groups
from jinfer.ops.kv_cache import kv_cache_shapes
from jinfer.ops.linear import add_projection, project, project_gated
from jinfer.ops.matrix import NO_NORM, ExpertWeights, Linear, RMSNorm, WeightMatrix
from jinfer.ops.moe import Experts, add_moe
from jinfer.ops.op_spec import matmul
from jinfer.ops.rope import Rotation
from jinfer.weights.decode import dequantize
from jinfer.weights.formats import BY_NAME

# A function and its arguments. All results have one row for each token. An array must be close to the reference's, and
# the arrays of a tuple must have the same bits, in the rows that all of them have.
Trial = tuple[Callable[..., list[Any]], tuple[Any, ...]]
# Five sequences decode, and two have a prefill that no tile divides. The first has several pages behind it.
_COUNTS = 1, 1, 1, 1, 1, 70, 3
_POSITIONS = 150, 31, 32, 0, 7, 21, 0
_PAGES = 5  # of each sequence
_ROWS = 80
# Attention has longer contexts, cut so finely that they have several sections, and several stripes in one part.
_ATTENTION_POSITIONS = 280, 31, 32, 0, 7, 200, 0
_ATTENTION_PAGES = 9
_ATTENTION_SPLIT: dict[str, Any] = {"attention_parts": 8, "attention_stripe": 2, "attention_section": 2}
_KEPT = 1, 0, 0, 1, 1, 2, 2  # of their rows, where the delta net advances
# The root mean square of a row's error, against that of the reference. Rounding to 8 bits costs about 1%.
_TOLERANCES = {"matmul": 0.04, "experts": 0.04, "attention": 0.02, "indexer": 1e-3, "delta-net": 1e-3, "streams": 1e-3}


def trial(kernel: Kernel, backend: Backend) -> Trial:
    """Builds a kernel's trial. The back end may use only that kernel, and the one that it needs beside it."""
    if isinstance(backend, PallasBackend):
        needed = matmul(BY_NAME["Q8_0"]) if kernel.op.operation in ("experts", "delta-net") else kernel.op
        target = dataclasses.replace(backend.target, least_quantized_rows=0)  # as for a large model
        backend = dataclasses.replace(backend, proven=frozenset({kernel, Kernel(needed)}), target=target)
        if kernel.op.operation == "attention":
            backend = dataclasses.replace(backend, target=dataclasses.replace(backend.target, **_ATTENTION_SPLIT))
    if kernel.op.operation == "attention":
        batch = _batch(_ATTENTION_POSITIONS, _ATTENTION_PAGES, backend)
    else:
        batch = _batch(_POSITIONS, _PAGES, backend)
    return _TRIALS[kernel.op.operation](_Random(backend), batch, *kernel.op.details)


def compare(kernel: Kernel, backend: Backend) -> Result:
    """Runs the kernel on the default device, and the reference on the CPU, where a faulty GPU cannot reach it."""
    function, arguments = trial(kernel, backend)
    found = jax.jit(function)(*arguments)
    with _on_cpu():
        function, arguments = trial(kernel, ReferenceBackend())
        wanted = jax.jit(function)(*arguments)
    errors = []
    for ours, theirs in zip(found, wanted, strict=True):
        if not isinstance(ours, tuple):
            error = np.linalg.norm(_real_rows(ours) - _real_rows(theirs), axis=1)
            errors.append(error / np.linalg.norm(_real_rows(theirs), axis=1))
    distance = float(np.concatenate(errors).max())
    if not distance <= _TOLERANCES[kernel.op.operation]:
        return {"error": f"a row is {distance:.2g} of its length away from the reference"}
    if not all(_have_same_bits(result) for result in found if isinstance(result, tuple)):
        return {"error": "a row's bits depend on the rows beside it"}
    return {"distance": distance}


def _batch(positions: Sequence[int], page_count: int, backend: Backend) -> Batch:
    """Packs the sequences, each of which has so many shuffled pages."""
    pages = np.random.default_rng(0).permutation(len(_COUNTS) * page_count).reshape(-1, page_count).tolist()
    chunks = [Chunk([0] * _COUNTS[i], positions[i], own, len(pages) - 1 - i) for i, own in enumerate(pages)]
    return pack(chunks, _ROWS, len(chunks), page_count, backend)


def _real_rows(result: jax.Array) -> np.ndarray:
    rows = np.asarray(result)[: sum(_COUNTS)]
    return rows.reshape(len(rows), -1)


def _have_same_bits(results: tuple[jax.Array, ...]) -> bool:
    first, *others = map(_real_rows, results)
    count = min(map(len, results))
    return all(np.array_equal(first[:count], other[:count]) for other in others)


def _on_cpu() -> AbstractContextManager[None]:
    return jax.default_device(jax.local_devices(backend="cpu")[0])


class _Random:
    def __init__(self, backend: Backend) -> None:
        self._rng = np.random.default_rng(1)
        self._backend = backend

    def __call__(self, *shape: int) -> Any:
        return self._rng.standard_normal(shape, np.float32)

    def norm(self, size: int) -> RMSNorm:
        return RMSNorm(1 + 0.2 * self(size), 1e-6)

    def rotation(self, pairs: int) -> Rotation:
        angles = 3 * self(_ROWS, pairs)
        return Rotation(jax.device_put(np.stack([np.cos(angles), np.sin(angles)], axis=1)), False)

    def matrix(self, name: str, rows: int, columns: int) -> WeightMatrix:
        """Makes a matrix from those blocks of random bytes whose weights have a likely size."""
        format = BY_NAME[name]
        blocks = self._rng.integers(256, size=(1 << 15, format.block_bytes), dtype=np.uint8)
        with _on_cpu():
            peaks = np.abs(jax.jit(dequantize, static_argnums=0)(format, blocks)).max(axis=1)
        kept = self._rng.choice(blocks[(peaks > 0.05) & (peaks < 0.5)], rows * columns // format.block_size)
        return self._backend.place(kept.ravel(), format, (rows, columns))

    def filled(self, shape: Any) -> np.ndarray:
        if shape.dtype.kind in "iu":
            return self._rng.integers(256, size=shape.shape, dtype=np.uint8).view(shape.dtype)
        return self(*shape.shape).astype(shape.dtype)


def _matmul(random: _Random, batch: Batch, name: str) -> Trial:
    def products(x: jax.Array, norm: RMSNorm, layers: list[Linear], residual: jax.Array, rows: BatchRows) -> list[Any]:
        gate, up, down = layers
        hidden = project_gated(x, norm, gate, up, rows, next_layer=down)
        gated = project_gated(x, norm, gate, up, rows)
        return [*project(x, norm, [gate, up], rows), gated, add_projection(residual, hidden, down, rows)]

    def all_kernels(x: jax.Array, norm: RMSNorm, layers: list[Linear], residual: jax.Array, batch: Batch) -> list[Any]:
        rows = embed(layers[0].weight, np.arange(_ROWS, dtype=np.int32)[::-1], batch.rows)
        prefill = products(x, norm, layers, residual, batch.rows)
        # Few rows that decode, and more of them, have kernels of their own.
        few, more = (
            products(x[:count], norm, layers, residual[:count], BatchRows(np.array(count, np.int32), batch.backend))
            for count in (3, 11)
        )
        like_prefill = more if is_quantized(name) else few  # the leading rows decode, also beside a prefill
        same_bits = [*zip(few, more, strict=True), *zip(like_prefill, prefill, strict=True)]
        return [rows, *prefill, *few, *more, *same_bits]

    shapes = (256, 1280), (256, 1280), (140, 256)
    layers = [Linear(random.matrix(name, rows, columns), random(rows)) for rows, columns in shapes]
    residual = 32 * random(_ROWS, 140)  # about as large as what is added to it
    return all_kernels, (random(_ROWS, 1280), random.norm(1280), layers, residual, batch)


def _attention(random: _Random, batch: Batch, size: str, group: str, *details: Any) -> Trial:
    def both_ways(
        inputs: tuple[Any, Any, Any, Any, Rotation], cache: Any, batch: Batch, chosen: jax.Array | None = None
    ) -> list[jax.Array]:
        """Attends as a prefill, and then as decoding for the long span's later rows and all others."""
        prefill, cache = attend(*inputs, cache, batch, gated=True, chosen=chosen)
        # Without its first rows, the span's other rows have new places in their tiles, and new neighbours.
        skipped = jnp.where(batch.row_counts > 50, 45, 0)
        spans = batch.spans + skipped[:, None] * np.array([1, -1, 1, 0])
        later = batch.replace(spans=spans, rows=BatchRows(batch.rows.count, batch.backend))
        decoded, _ = attend(*inputs, cache, later, gated=True, chosen=chosen)
        _, positions = later.locate_rows()
        return [prefill, jnp.where(positions[:, None] < 0, prefill, decoded)]

    def variants(q: Any, k: Any, v: Any, norms: Any, rotation: Rotation, cache: Any, batch: Batch) -> list[Any]:
        gated, decoded = both_ways((q, k, v, norms, rotation), cache, batch)
        plain = q[:, : gated.shape[1]], k, v, (NO_NORM, NO_NORM), rotation.replace(interleaved=True)
        # A drafter's block: rows that all decode, and see the stored rows of another batch through a window.
        earlier = batch.with_spans(start_positions=jnp.maximum(batch.start_positions - 9, 0))
        block = batch.replace(rows=BatchRows(batch.rows.count, batch.backend))
        stored = store_kv(v, k, norms[1], rotation, cache, earlier)
        drafted, _ = attend(*plain, stored, block, mask=AttentionMask(causal=False, window=40))
        return [gated, decoded, attend(*plain, cache, batch)[0], drafted, (gated, decoded)]

    def sparsely(q: Any, k: Any, v: Any, norms: Any, rotation: Rotation, cache: Any, batch: Batch) -> list[Any]:
        _, positions = batch.locate_rows()
        complete = (positions[:, None] + 1) // cache.index.group
        most = 64 // cache.index.group
        chosen = jnp.arange(most) * jnp.maximum(complete, most) // most  # spread evenly
        prefill, decoded = both_ways((q, k, v, norms, rotation), cache, batch, chosen)
        return [prefill, decoded, (prefill, decoded)]

    head = int(size)
    types = details[:2]
    index = (32, int(details[3])) if "sparse" in details else None
    cache = jax.tree.map(random.filled, kv_cache_shapes(batch.pages.size, 2, head, types, index))
    for side in (cache.keys, cache.values):
        if side.scales is not None:
            side.scales[:] /= 64 if side.type == "q8_0" else 4
    qkv = [random(_ROWS, heads * head) for heads in (4 * int(group), 2, 2)]
    rotation = random.rotation(head // 4)
    return sparsely if index else variants, (*qkv, (random.norm(head), random.norm(head)), rotation, cache, batch)


def _indexer(random: _Random, batch: Batch, size: str, group: str, type: str) -> Trial:
    def choices(q: Any, k: Any, norms: Any, rotation: Rotation, index: Any, batch: Batch) -> list[jax.Array]:
        chosen, index = choose_groups(q, k, norms, rotation, index, batch, 64)
        _, positions = batch.locate_rows()
        is_chosen = jnp.arange(chosen.shape[1]) < (positions[:, None] + 1) // index.group
        return [jnp.where(is_chosen, chosen, 0) + 1.0, index.keys.astype(jnp.float32), index.parts.astype(jnp.float32)]

    head = int(size)
    index = jax.tree.map(
        random.filled, kv_cache_shapes(len(_COUNTS) * _PAGES, 1, 32, (type, type), (head, int(group))).index
    )
    qk = random(_ROWS, 4 * head), random(_ROWS, head)
    norms = random.norm(head), random.norm(head)
    return choices, (*qk, norms, random.rotation(head // 4), index, batch)


def _delta_net(random: _Random, batch: Batch, size: str, taps: str) -> Trial:
    def with_state(inputs: Any, rule: DeltaRule, states: DeltaNetState, output: Linear, batch: Batch) -> list[Any]:
        mixed, gate, beta, alpha = inputs
        prefill = batch.with_spans(is_tentative=np.resize([True, False], len(_COUNTS)))
        decoding = prefill.replace(rows=BatchRows(batch.rows.count, batch.backend))

        def run(rule: DeltaRule, batch: Batch, next_layer: Linear | None = None) -> tuple[Any, DeltaNetState]:
            return delta_net(mixed, gate, beta, alpha, rule, states, batch, next_layer)

        out, after = run(rule, prefill)
        other, _ = run(rule.replace(sigmoid_gate=True), decoding)
        prefill_out, _ = run(rule, prefill, output)
        decoding_out, after_decoding = run(rule, decoding, output)
        projected = tuple(project(x, NO_NORM, [output], decoding.rows)[0] for x in (out, prefill_out, decoding_out))
        same_states = (after.windows, after_decoding.windows), (after.matrices, after_decoding.matrices)
        advanced = rule.advance([mixed, beta, alpha], after, batch.with_spans(row_counts=np.array(_KEPT, np.int32)))
        return [out, other, advanced.windows, advanced.matrices, projected, *same_states]

    head = int(size)
    slots = len(_COUNTS)
    rule = DeltaRule(random(int(taps), 10 * head), -0.2 * np.abs(random(6)), random(6), random.norm(head), 2)
    states = DeltaNetState(random(slots, int(taps) - 1, 10 * head), random(slots, 6, head, head))
    inputs = [random(_ROWS, width) for width in (10 * head, 6 * head, 6, 6)]
    return with_state, (inputs, rule, states, Linear(random.matrix("Q8_0", 16, 6 * head)), batch)


def _experts(random: _Random, batch: Batch) -> Trial:
    gate, up, down = (ExpertWeights(random.matrix("Q8_0", 7 * 256, 256), 256) for _ in range(3))
    x, router, shared, logit = (random(_ROWS, width) for width in (256, 7, 256, 1))
    arguments = x, random.norm(256), router, Experts(gate, up, down, 3), shared, logit, batch.rows
    return lambda *arguments: [add_moe(*arguments)], arguments


def _streams(random: _Random, batch: Batch) -> Trial:
    def opened(x: jax.Array, norm: RMSNorm, inject: jax.Array, batch: Batch) -> list[Any]:
        return list(open_streams(x, norm, inject, 3, batch.rows))

    return opened, (random(_ROWS, 1920), random.norm(1920), random(3, 1920) / 16, batch)


_TRIALS: dict[str, Callable[..., Trial]] = {
    "matmul": _matmul,
    "attention": _attention,
    "indexer": _indexer,
    "delta-net": _delta_net,
    "experts": _experts,
    "streams": _streams,
}

if __name__ == "__main__":
    serve(lambda name: compare(Kernel.named(name), choose_backend()))
