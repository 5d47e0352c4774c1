"""Chooses the matmul for each row.

The kernels for a quantized matrix all give the same bits, so the choice is one of speed. Those for a matrix of floats
do not, so its rows that decode always take the few-row kernel, also beside a prefill.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.catalogue import matmul
from jinfer.ops.backend import Backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.matrix import Linear, RMSNorm, WeightMatrix
from jinfer.weights.formats import BY_NAME
from pallas_kernels.activations import InputLayout, prepare_input
from pallas_kernels.dequantize import dequantize_rows
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.formats import FORMATS
from pallas_kernels.gemm_batch import gemm_batch
from pallas_kernels.gemm_floats import gemm_floats
from pallas_kernels.gemm_prefill import gemm_prefill
from pallas_kernels.gemv import gemv
from pallas_kernels.jobs import make_jobs
from pallas_kernels.target import Target
from pallas_kernels.tiling import Tiled


class Decoding(NamedTuple):
    """The leading rows: how many there are, and may be, and their jobs of up to `tokens` rows."""

    count: Any
    most: int
    jobs: jax.Array
    tokens: int


class Prefill(NamedTuple):
    """The other rows: each matrix of a stack has those from its first up to its end."""

    firsts: Any
    ends: Any
    tokens: int  # of a job on the tensor cores


@dataclass
class Products:
    """Products of norm(x)[sources], where a source of -1 is padding. They share the forms that x is written in."""

    x: jax.Array
    norm: RMSNorm
    sources: jax.Array
    decoding: Decoding
    prefill: Prefill | None
    backend: Backend
    _forms: dict[InputLayout, Any] = field(default_factory=dict)

    def dense(self, layer: Linear, gate: jax.Array | None, residual: jax.Array | None) -> jax.Array:
        matrix = tiled(layer.weight)
        epilogue = Epilogue(layer.bias, gate, residual)
        target = self._target
        if FORMATS[matrix.format].quantized and self._has_tensor_cores(matrix):
            if self.prefill:
                return self._prefill(matrix, epilogue, self.prefill._replace(firsts=0))
            if self.decoding.most > target.few_tokens:
                jobs = self._jobs(0, self.decoding.count, target.batch_tokens)
                return gemm_batch(matrix, self._form("bytes"), jobs, epilogue, target)
        return self.times(matrix, epilogue)

    def times(self, matrix: Tiled, epilogue: Epilogue) -> jax.Array:
        """With the few-row kernel for the rows that decode."""
        others = self._prefill(matrix, epilogue, self.prefill) if self.prefill else None
        return self._few(matrix, self.decoding.jobs, self.decoding.tokens, epilogue, others)

    def _prefill(self, matrix: Tiled, epilogue: Epilogue, rows: Prefill) -> jax.Array:
        target = self._target
        if not self._has_tensor_cores(matrix):
            jobs = self._jobs(rows.firsts, rows.ends, target.few_tokens)
            return self._few(matrix, jobs, target.few_tokens, epilogue, None)
        jobs = self._jobs(rows.firsts, rows.ends, rows.tokens)
        if FORMATS[matrix.format].quantized:
            return gemm_prefill(matrix, self._form("bytes"), jobs, epilogue, rows.tokens, target)
        return gemm_floats(matrix, self._form("fragments"), jobs, epilogue, rows.tokens, target)

    def _few(self, matrix: Tiled, jobs: jax.Array, tokens: int, epilogue: Epilogue, into: Any) -> jax.Array:
        x = self._form("bytes" if FORMATS[matrix.format].quantized else "floats")
        return gemv(matrix, x, jobs, epilogue, into, tokens, len(self.sources), self._target)

    def _jobs(self, firsts: Any, ends: Any, tokens: int) -> jax.Array:
        length = len(self.sources)
        return make_jobs(firsts, ends, tokens, -(-length // tokens) + min(length, jnp.size(ends)) - 1)

    def _form(self, form: InputLayout) -> Any:
        if form not in self._forms:
            self._forms[form] = prepare_input(
                self.x, self.norm.weight, self.norm.epsilon, self.sources, form, self._target
            )
        return self._forms[form]

    def _has_tensor_cores(self, matrix: Tiled) -> bool:
        return self.backend.runs(matmul(BY_NAME[matrix.format]).for_prefill)

    @property
    def _target(self) -> Target:
        assert self.backend.target
        return self.backend.target


def dense_products(x: jax.Array, norm: RMSNorm, rows: BatchRows) -> Products:
    target, index = rows.backend.target, jnp.arange(len(x))
    assert target
    count, most = rows.decoders(len(x))
    tokens = min(target.few_tokens, most)
    decoding = Decoding(count, most, make_jobs(0, count, tokens, -(-most // tokens)), tokens)
    # With more tokens, Turing's shared memory would hold only one block.
    prefill_tokens = min(target.prefill_tokens, 32) if target.is_turing else target.prefill_tokens
    prefill = None if rows.decoding is None else Prefill(count, rows.count, prefill_tokens)
    return Products(x, norm, jnp.where(index < rows.count, index, -1), decoding, prefill, rows.backend)


def look_up(matrix: WeightMatrix, ids: jax.Array, backend: Backend) -> jax.Array:
    return dequantize_rows(tiled(matrix), ids, backend.target)


def tiled(matrix: WeightMatrix) -> Tiled:
    return Tiled(matrix.data, matrix.format.name, *matrix.shape)
