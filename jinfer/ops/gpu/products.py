"""Chooses the matmul for each row. Rows that decode always take the few-row kernel, also beside a prefill."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinfer.ops.backend import Backend
from jinfer.ops.batch import Rows
from jinfer.ops.gpu.catalogue import matmul
from jinfer.ops.matrix import Dense, Matrix, Norm
from jinfer.weights.formats import BY_NAME
from pallas_kernels.activations import Form, prepare
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.formats import FORMATS
from pallas_kernels.jobs import cut
from pallas_kernels.matmul_few import matmul_few
from pallas_kernels.matmul_tensor import matmul_tensor
from pallas_kernels.tiling import Tiled
from pallas_kernels.unpack import unpack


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
    norm: Norm
    sources: jax.Array
    decoding: Decoding
    prefill: Prefill | None
    backend: Backend
    _forms: dict[tuple[Form, bool], Any] = field(default_factory=dict)

    def dense(self, layer: Dense, gate: jax.Array | None, residual: jax.Array | None) -> jax.Array:
        return self.times(tiled(layer.weight), Epilogue(layer.bias, gate, residual))

    def times(self, matrix: Tiled, epilogue: Epilogue) -> jax.Array:
        form: Form = "bytes" if FORMATS[matrix.format].quantized else "floats"
        (_, _, jobs, tokens), target = self.decoding, self.backend.target
        others = self._prefill(matrix, epilogue, form, self.prefill) if self.prefill else None
        return matmul_few(matrix, self._form(form, True), jobs, epilogue, others, tokens, len(self.sources), target)

    def _prefill(self, matrix: Tiled, epilogue: Epilogue, form: Form, rows: Prefill) -> jax.Array:
        length, target = len(self.sources), self.backend.target
        assert target

        def jobs(tokens: int) -> jax.Array:
            return cut(rows.firsts, rows.ends, tokens, -(-length // tokens) + min(length, jnp.size(rows.ends)) - 1)

        if self.backend.runs(matmul(BY_NAME[matrix.format]).for_prefill):
            return matmul_tensor(
                matrix, self._form("fragments", False), jobs(rows.tokens), epilogue, rows.tokens, target
            )
        tokens = target.few_tokens
        return matmul_few(matrix, self._form(form, False), jobs(tokens), epilogue, None, tokens, length, target)

    def _form(self, form: Form, decoding: bool) -> Any:
        if (form, decoding) not in self._forms:
            wanted = (jnp.arange(len(self.sources)) < self.decoding.count) == decoding
            sources = jnp.where(wanted, self.sources, -1)[: self.decoding.most if decoding else None]
            self._forms[form, decoding] = prepare(
                self.x, self.norm.weight, self.norm.epsilon, sources, form, self.backend.target
            )
        return self._forms[form, decoding]


def dense_products(x: jax.Array, norm: Norm, rows: Rows) -> Products:
    target, index = rows.backend.target, jnp.arange(len(x))
    assert target
    count, most = rows.decoders(len(x))
    tokens = min(target.few_tokens, most)
    decoding = Decoding(count, most, cut(0, count, tokens, -(-most // tokens)), tokens)
    prefill = None if rows.decoding is None else Prefill(count, rows.count, target.tensor_tokens)
    return Products(x, norm, jnp.where(index < rows.count, index, -1), decoding, prefill, rows.backend)


def look_up(matrix: Matrix, ids: jax.Array, backend: Backend) -> jax.Array:
    return unpack(tiled(matrix), ids, backend.target)


def tiled(matrix: Matrix) -> Tiled:
    return Tiled(matrix.data, matrix.format.name, *matrix.shape)
