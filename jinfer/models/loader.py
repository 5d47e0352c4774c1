"""Hands a file's tensors to the layers that ask for them, checked against the shapes that they expect."""

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.models.config import TABLE, TABLE_SCALE, Config, trunk_tensors
from jinfer.ops.backend import Backend
from jinfer.ops.matrix import Linear, RMSNorm, WeightMatrix, place_matrix
from jinfer.ops.ngrams import FP8, HostTable
from jinfer.weights.decode import DECODERS, dequantize
from jinfer.weights.formats import Format
from jinfer.weights.header import Header, Tensor
from jinfer.weights.mapping import MappedFiles, MappedRows

SCALED_TYPE = "NVFP4"  # only the reference applies a matrix's scales, and this type has no kernels
_ALIGNMENT = 64  # JAX copies a host array that starts anywhere else
_INTEGERS = {"I32": np.int32, "I64": np.int64}


class WeightLoader:
    def __init__(
        self,
        header: Header,
        config: Config,
        backend: Backend,
        load_mode: str = "mmap",
        tensors: Sequence[Tensor] | None = None,
    ) -> None:
        """It hands out only `tensors`, which by default are those of the trunk."""
        self.header, self.config, self._backend = header, config, backend
        # For what is used where it lies, and for what is copied.
        self._kept, self._passing = MappedFiles(load_mode), MappedFiles(load_mode.removesuffix("+mlock"))
        self._tensors = {tensor.name: tensor for tensor in tensors or trunk_tensors(header, config)}
        self._unused = dict(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str, *shape: int, rows: range | None = None) -> WeightMatrix:
        """The tensor as a matrix, whose rows are all its leading axes; or only some of those rows.

        What comes back may be one device's part, of a smaller shape.
        """
        return self._matrix(self._tensor(name, shape), rows or range(math.prod(shape[:-1])))

    def place(
        self,
        data: np.ndarray,
        format: Format,
        shape: tuple[int, int],
        offset: int,
        backend: Backend,
        device: Any = None,
    ) -> WeightMatrix:
        matrix = place_matrix(data, format, shape, backend, offset, device)
        if not backend.native:  # it has been copied
            jax.block_until_ready(matrix)
            self._passing.release()
        return matrix

    def floats(self, name: str, *shape: int) -> jax.Array:
        """A small tensor in F32, with its axes reversed."""
        return self._floats(self._tensor(name, shape), shape)

    def few_rows(self, name: str, count: int, columns: int, rows: range | None = None) -> jax.Array:
        """A matrix of too few rows for a matmul's tiles, or only some rows of one, in F32."""
        return self._few_rows(self._tensor(name, (count, columns)), rows or range(count))

    def table(self, rows: int, columns: int, beside: str) -> WeightMatrix | HostTable:
        """The table of n-grams, of so many rows or more, for the block that has the tensor `beside`. It is not read."""
        if (tensor := self.header.tensors.get(TABLE)) is None:
            raise self.header.error(f"tensor {TABLE!r} is missing")
        if tensor.shape[1:] != (columns,) or not rows <= tensor.shape[0] < 2**31:
            wanted = f"{rows:,} or more rows of {columns}, and fewer than 2^31"
            raise self.header.error(f"tensor {TABLE!r} has the shape {list(tensor.shape)}, not {wanted}")
        if tensor.format.name not in {*DECODERS, FP8}:
            raise self.header.error(f"tensor {TABLE!r} has the type {tensor.format.name}, which jinfer cannot run")
        mapped, scale = MappedRows(tensor), self.header.tensors.get(TABLE_SCALE)
        if scale and (scale.shape, scale.format.name) != ((1,), "F32"):
            raise self.header.error(f"tensor {TABLE_SCALE!r} should be one number in F32")
        if scale or not self._backend_of(beside).has_kernels(tensor.format):
            return HostTable(mapped, self._values(scale, ()).item() if scale else 1.0)
        return WeightMatrix(self._in_place(mapped.data, beside), tensor.format, (tensor.shape[0], columns), mapped.lead)

    def pass_over(self, prefix: str) -> None:
        """The tensors whose names start so may be left unused."""
        self._unused = {name: tensor for name, tensor in self._unused.items() if not name.startswith(prefix)}

    def values(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor in F32 on the host, from which to make an `array`."""
        return self._values(self._tensor(name, shape), shape)

    def array(self, values: np.ndarray) -> jax.Array:
        array: jax.Array = jax.device_put(values)
        return array

    def token_ids(self, name: str, count: int) -> jax.Array:
        tensor = self._tensor(name, (count,), _INTEGERS)
        ids = self._passing.view(tensor, 0, tensor.nbytes).copy().view(_INTEGERS[tensor.format.name])
        if ((ids < 0) | (ids >= self.config.vocab_size)).any():
            raise self.header.error(f"tensor {name!r} names tokens outside the vocabulary")
        return self.array(ids.astype(np.int32))

    def dense(self, name: str, outputs: int, inputs: int) -> Linear:
        bias = self.floats(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Linear(self.matrix(f"{name}.weight", outputs, inputs), bias)

    def denses(self, prefix: str, outputs: Mapping[str, int], inputs: int, fused: str) -> list[Linear]:
        """The layers named in `outputs`, which a file may also store as the rows of one tensor, named `fused`."""
        if f"{prefix}.{fused}.weight" not in self:
            return [self.dense(f"{prefix}.{name}", size, inputs) for name, size in outputs.items()]
        ends = [0, *itertools.accumulate(outputs.values())]
        parts = itertools.starmap(range, itertools.pairwise(ends))
        return [Linear(self.matrix(f"{prefix}.{fused}.weight", ends[-1], inputs, rows=rows)) for rows in parts]

    def norm(self, name: str, size: int) -> RMSNorm:
        return RMSNorm(self.floats(f"{name}.weight", size), self.config.norm_epsilon)

    def finish(self, params: object) -> None:
        """Refuses a file with tensors left over, since a model that ignored them would be quietly wrong."""
        for name in self._unused:
            raise self.header.error(f"tensor {name!r} has no place in the {self.config.architecture} architecture")
        jax.block_until_ready(params)
        self._passing.release()

    def _matrix(self, tensor: Tensor, rows: range) -> WeightMatrix:
        columns, backend = tensor.shape[-1], self._backend
        start, size = (tensor.format.size(count * columns) for count in (rows.start, len(rows)))
        offset = self._lead(tensor, start, backend)
        data = self._files_for(backend).view(tensor, start - offset, offset + size)
        return self.place(data, tensor.format, (len(rows), columns), offset, backend).replace(
            scales=self._scales(tensor)
        )

    def _scales(self, tensor: Tensor) -> tuple[float, ...]:
        """Reads the factors that go with an NVFP4 matrix: one for all of it, or one for each expert.

        Its `input_scale` serves only kernels that round the input to four bits, and so is passed over.
        """
        if tensor.format.name != SCALED_TYPE:
            return ()
        stem = tensor.name.removesuffix(".weight")
        self._unused.pop(f"{stem}.input_scale", None)
        self._unused.pop(f"{stem}.scale", None)
        scale = self.header.tensors.get(f"{stem}.scale")
        if scale is None:
            return ()
        count = math.prod(tensor.shape[:-2])
        if scale.format.name != "F32" or math.prod(scale.shape) not in (1, count):
            raise self.header.error(f"tensor {scale.name!r} should be one number in F32, or one for each expert")
        values = self._values(scale, scale.shape).ravel()
        if not np.isfinite(values).all():
            raise self.header.error(f"tensor {scale.name!r} holds values that are not finite")
        return tuple(values.tolist())

    def _lead(self, tensor: Tensor, start: int, backend: Backend) -> int:
        """How many bytes early a view must begin to be used in place."""
        return (tensor.offset + start) % _ALIGNMENT if backend.has_kernels(tensor.format) else 0

    def _files_for(self, backend: Backend) -> MappedFiles:
        return self._kept if backend.native else self._passing

    def _floats(self, tensor: Tensor, shape: tuple[int, ...]) -> jax.Array:
        return self.array(np.ascontiguousarray(self._values(tensor, shape).T))

    def _few_rows(self, tensor: Tensor, rows: range) -> jax.Array:
        return self.array(self._values(tensor, (len(rows), tensor.shape[-1]), first_row=rows.start))

    def _backend_of(self, name: str) -> Backend:
        return self._backend

    def _in_place(self, data: np.ndarray, beside: str) -> jax.Array:
        """On the CPU, an array that starts at a page is not copied."""
        return self.array(data)

    def _values(self, tensor: Tensor, shape: tuple[int, ...], device: Any = None, first_row: int = 0) -> np.ndarray:
        start, size = tensor.format.size(first_row * tensor.shape[-1]), tensor.format.size(math.prod(shape))
        data = self._passing.view(tensor, start, size).copy()
        if tensor.format.name == "F32":  # which is the rule, and taking it as it is spares a compilation
            return data.view(np.float32).reshape(shape)
        return np.reshape(np.asarray(dequantize(tensor.format, jax.device_put(data, device))), shape)

    def _tensor(self, name: str, shape: tuple[int, ...], types: Container[str] = DECODERS) -> Tensor:
        if name not in self:
            raise self.header.error(f"tensor {name!r} is missing")
        tensor = self._tensors[name]
        if tensor.shape not in (shape, (1, *shape)):
            raise self.header.error(f"tensor {name!r} has the shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.format.name not in types:
            raise self.header.error(f"tensor {name!r} has the type {tensor.format.name}, which jinfer cannot run")
        self._unused.pop(name, None)
        return tensor
