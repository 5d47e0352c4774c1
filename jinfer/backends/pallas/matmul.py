"""Chooses the matmul kernel for each row.

The kernels for a quantized matrix all give the same bits, so the choice is one of speed. Those for a matrix of floats
do not, so its rows that decode always take the few-row kernel, also beside a prefill.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.catalogue import Kernel, is_quantized
from jinfer.ops.batch import BatchRows
from jinfer.ops.matrix import Linear, RMSNorm, WeightMatrix
from jinfer.ops.op_spec import matmul
from jinfer.weights.formats import BY_NAME
from pallas_kernels.activations import InputLayout, prepare_input
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.gemm_batch import gemm_batch
from pallas_kernels.gemm_floats import gemm_floats
from pallas_kernels.gemm_prefill import gemm_prefill
from pallas_kernels.gemv import gemv
from pallas_kernels.jobs import make_jobs
from pallas_kernels.projections import Projection, multiply
from pallas_kernels.quantized import Quantized
from pallas_kernels.target import Target
from pallas_kernels.tiling import Tiled


class DecodeRows(NamedTuple):
    """The leading rows of a batch, which decode."""

    rows: Any
    most: int  # the static limit of `rows`
    jobs: jax.Array
    tokens: int  # the most rows of a job


class PrefillRows(NamedTuple):
    """The other rows. Each matrix of a stack has those from its first up to its end."""

    firsts: Any
    ends: Any
    tokens: int  # the most rows of a job on the tensor cores


class Matmuls:
    """Multiplies norm(x)[sources] by matrices. A source of -1 is padding.

    The input is converted once for each layout that the kernels read, unless its producer has quantized it. If all rows
    decode, the matrices that take the same kernel and layout share a launch.
    """

    def __init__(
        self,
        x: jax.Array | Quantized,
        norm: RMSNorm,
        sources: jax.Array,
        decode: DecodeRows,
        prefill: PrefillRows | None,
        backend: Any,
    ) -> None:
        self._x = x
        self._norm = norm
        self._sources = sources
        self._decode = decode
        self._prefill = prefill
        self._backend = backend
        self._target: Target = backend.target
        self._inputs: dict[tuple[InputLayout, int | None], Any] = {}

    def multiply(self, projections: Sequence[Projection]) -> list[jax.Array]:
        """Returns the result of each projection."""
        if self._prefill:
            return [self._multiply_with_prefill(projection, self._prefill) for projection in projections]
        launches: dict[tuple[bool, bool], list[int]] = {}
        for index, projection in enumerate(projections):
            launches.setdefault(self._kind(projection), []).append(index)
        results: dict[int, jax.Array] = {}
        for indices in launches.values():
            results.update(zip(indices, self._multiply_decoding([projections[i] for i in indices]), strict=True))
        return [results[index] for index in range(len(projections))]

    def multiply_gated(self, gate: Projection, up: Projection, may_quantize: bool = False) -> Any:
        """Returns silu(gate) * up. If it `may_quantize`, the result is `Quantized` where that saves a launch."""
        if not self._prefill and self._kind(gate) == self._kind(up):
            quantizes = may_quantize and up.matrix.rows >= self._target.least_quantized_rows
            return self._multiply_decoding([gate, up], "bytes" if quantizes else "floats")[0]
        (gates,) = self.multiply([gate])
        return self.multiply([Projection(up.matrix, dataclasses.replace(up.epilogue, gate=gates))])[0]

    def _multiply_with_prefill(self, projection: Projection, rows: PrefillRows) -> jax.Array:
        """Takes the few-row kernel for the rows that decode, and a prefill's for the others."""
        others = self._multiply_prefill(projection, rows)
        return self._multiply_few([projection], self._decode.jobs, self._decode.tokens, into=[others])[0]

    def _multiply_decoding(
        self, projections: list[Projection], gated_layout: InputLayout | None = None
    ) -> list[jax.Array]:
        return self._multiply_few(projections, self._decode.jobs, self._decode.tokens, gated_layout=gated_layout)

    def _multiply_prefill(self, projection: Projection, rows: PrefillRows) -> jax.Array:
        matrix, epilogue = projection
        target = self._target
        if not self._has_tensor_cores(matrix):
            jobs = self._jobs(rows.firsts, rows.ends, target.few_tokens)
            return self._multiply_few([projection], jobs, target.few_tokens)[0]
        jobs = self._jobs(rows.firsts, rows.ends, rows.tokens)
        if is_quantized(matrix.format):
            return gemm_prefill(matrix, self._input("bytes"), jobs, epilogue, rows.tokens, target)
        return gemm_floats(matrix, self._input("fragments"), jobs, epilogue, rows.tokens, target)

    def _multiply_few(
        self,
        projections: list[Projection],
        jobs: jax.Array,
        tokens: int,
        into: Any = None,
        gated_layout: InputLayout | None = None,
    ) -> list[jax.Array]:
        matrix = projections[0].matrix
        if is_quantized(matrix.format):
            x = self._input("bytes")
        elif self._has_tensor_cores(matrix):  # they take the prefill, so only the rows that decode are copied
            x = self._input("floats", rows=self._decode.most)
        else:
            x = self._input("floats")
        return multiply(gemv, projections, x, jobs, into, tokens, len(self._sources), gated_layout, self._target)

    def _kind(self, projection: Projection) -> tuple[bool, bool]:
        """Returns what decides a matrix's kernel and the layout of its input."""
        return is_quantized(projection.matrix.format), self._has_tensor_cores(projection.matrix)

    def _jobs(self, firsts: Any, ends: Any, tokens: int) -> jax.Array:
        length = len(self._sources)
        most_jobs = -(-length // tokens) + min(length, jnp.size(ends)) - 1
        return make_jobs(firsts, ends, tokens, most_jobs)

    def _input(self, layout: InputLayout, rows: int | None = None) -> Any:
        """Returns the input in a layout, or only its leading `rows`."""
        if isinstance(self._x, Quantized):
            return self._x
        if (layout, rows) not in self._inputs:
            norm = self._norm
            sources = self._sources[:rows]
            self._inputs[layout, rows] = prepare_input(
                self._x, norm.weight, norm.epsilon, sources, layout, self._target
            )
        return self._inputs[layout, rows]

    def _has_tensor_cores(self, matrix: Tiled) -> bool:
        return self._backend.runs(Kernel(matmul(BY_NAME[matrix.format]), tensor_cores=True))


class DenseMatmuls(Matmuls):
    """Multiplies all rows by the same matrix, so that rows that decode can share the tensor cores with others."""

    def __init__(self, x: jax.Array | Quantized, norm: RMSNorm, rows: BatchRows) -> None:
        target = rows.backend.target
        length = x.rows if isinstance(x, Quantized) else len(x)
        count, most = rows.decoding_rows(length)
        tokens = min(target.few_tokens, most)
        decode = DecodeRows(count, most, make_jobs(0, count, tokens, -(-most // tokens)), tokens)
        # With more tokens, Turing's shared memory would hold only one block.
        prefill_tokens = min(target.prefill_tokens, 32) if target.is_turing else target.prefill_tokens
        prefill = None if rows.decoding is None else PrefillRows(count, rows.count, prefill_tokens)
        index = jnp.arange(length)
        super().__init__(x, norm, jnp.where(index < rows.count, index, -1), decode, prefill, rows.backend)

    def _multiply_with_prefill(self, projection: Projection, rows: PrefillRows) -> jax.Array:
        if self._has_int8_gemm(projection.matrix):
            return self._multiply_prefill(projection, rows._replace(firsts=0))
        return super()._multiply_with_prefill(projection, rows)

    def _multiply_decoding(
        self, projections: list[Projection], gated_layout: InputLayout | None = None
    ) -> list[jax.Array]:
        target = self._target
        if self._decode.most <= target.few_tokens or not self._has_int8_gemm(projections[0].matrix):
            return super()._multiply_decoding(projections, gated_layout)
        tokens = target.batch_tokens
        jobs = self._jobs(0, self._decode.rows, tokens)
        x = self._input("bytes")
        return multiply(gemm_batch, projections, x, jobs, None, tokens, x.rows, gated_layout, target)

    def _has_int8_gemm(self, matrix: Tiled) -> bool:
        return is_quantized(matrix.format) and self._has_tensor_cores(matrix)


def as_projection(layer: Linear, gate: jax.Array | None, residual: jax.Array | None) -> Projection:
    return Projection(as_tiled(layer.weight), Epilogue(layer.bias, gate, residual))


def as_tiled(matrix: WeightMatrix) -> Tiled:
    return Tiled(matrix.data, matrix.format.name, *matrix.shape)
