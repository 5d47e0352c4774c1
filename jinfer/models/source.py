"""Hands a file's tensors to the layers that ask for them, checked against the shapes that they expect."""

import jax
import numpy as np

from jinfer.models.config import Config
from jinfer.ops.backend import Backend
from jinfer.ops.matrix import Dense, Matrix, Norm
from jinfer.weights.decode import DECODERS, dequantize
from jinfer.weights.header import Header, Tensor
from jinfer.weights.mapping import MappedFiles

_ALIGNMENT = 64  # JAX copies a host array that starts anywhere else


class Source:
    def __init__(self, header: Header, config: Config, backend: Backend) -> None:
        self.header, self.config, self._backend = header, config, backend
        self._files = MappedFiles()
        self._unused = dict.fromkeys(header.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.header.tensors

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        tensor = self._tensor(name, (outputs, inputs))
        offset = tensor.offset % _ALIGNMENT if self._backend.has_kernels(tensor.format) else 0
        return Matrix(jax.device_put(self._files.view(tensor, offset)), tensor.format, (outputs, inputs), offset)

    def vector(self, name: str, size: int) -> jax.Array:
        tensor = self._tensor(name, (size,))
        data = self._files.view(tensor).copy()
        if tensor.format.name == "F32":  # nearly always, and it spares a compilation
            return jax.device_put(data.view(np.float32))
        return dequantize(tensor.format, jax.device_put(data))

    def dense(self, name: str, outputs: int, inputs: int) -> Dense:
        bias = self.vector(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Dense(self.matrix(f"{name}.weight", outputs, inputs), bias)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), self.config.norm_epsilon)

    def finish(self, params: object) -> None:
        """Refuses a file with tensors left over, since a model that ignored them would be quietly wrong."""
        for name in self._unused:
            raise self.header.error(f"tensor {name!r} has no place in the {self.config.architecture} architecture")
        jax.block_until_ready(params)
        self._files.release()

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self:
            raise self.header.error(f"tensor {name!r} is missing")
        tensor = self.header.tensors[name]
        if tensor.shape != shape:
            raise self.header.error(f"tensor {name!r} has the shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.format.name not in DECODERS:
            raise self.header.error(f"tensor {name!r} has the type {tensor.format.name}, which jinfer cannot run")
        self._unused.pop(name, None)
        return tensor
