"""Reads the tensors that specs describe, and puts each device's part of them on that device."""

import functools
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from jinfer.errors import ModelError
from jinfer.models.sharding import COLUMNS
from jinfer.models.tensors import Kind, Shard, TensorSpec
from jinfer.ops.backend import Backend
from jinfer.ops.matrix import WeightMatrix
from jinfer.ops.ngrams import HostTable
from jinfer.ops.op_spec import matmul
from jinfer.weights.decode import dequantize
from jinfer.weights.formats import Format
from jinfer.weights.header import Tensor
from jinfer.weights.mapping import MappedFiles, MappedRows

Tree = TypeVar("Tree")

_ALIGNMENT = 64  # JAX copies a host array that starts anywhere else
_PLAIN_TYPES = {"F32": np.float32, "I32": np.int32, "I64": np.int64}  # reading these needs no compilation


class Placement(Protocol):
    """The devices that some weights go to. Equal placements share the tensors that they have in common."""

    @property
    def backend(self) -> Backend: ...

    @property
    def device_count(self) -> int: ...

    @property
    def local_devices(self) -> Mapping[int, Any]:
        """This process's devices, by their index among all. None stands for JAX's default device."""

    def assemble(self, parts: list[jax.Array], shape: tuple[int, ...], dtype: Any, replicated: bool) -> jax.Array:
        """Makes one array of the local devices' parts, each of which has this `shape`."""


@dataclass(frozen=True)
class DefaultPlacement:
    """Puts whole tensors on JAX's default device."""

    backend: Backend
    device_count = 1

    @property
    def local_devices(self) -> Mapping[int, Any]:
        return {0: None}

    def assemble(self, parts: list[jax.Array], shape: tuple[int, ...], dtype: Any, replicated: bool) -> jax.Array:
        return parts[0]


class WeightLoader:
    """Loads each tensor once for each placement, and reads only the parts of this process's devices."""

    def __init__(self, load_mode: str = "mmap") -> None:
        self._in_place = MappedFiles(load_mode)  # for the bytes that kernels read where they lie
        self._copied = MappedFiles(load_mode.removesuffix("+mlock"))
        self._loaded: dict[tuple[TensorSpec, Placement], Any] = {}

    def load(self, tree: Tree, placement: Placement, replicated: Container[TensorSpec] = ()) -> Tree:
        """Replaces each `TensorSpec` and each NumPy array in a pytree with an array on the placement's devices.

        Every device holds all of the `replicated` tensors, whatever their shard axes are.
        """

        def load_leaf(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return _put([leaf], placement)
            if not isinstance(leaf, TensorSpec):
                return leaf
            if (leaf, placement) not in self._loaded:
                shard = leaf.shard(1 if leaf in replicated else placement.device_count)
                self._loaded[leaf, placement] = self._load_tensor(leaf, shard, placement)
            return self._loaded[leaf, placement]

        return jax.tree.map(load_leaf, tree)

    def read(self, spec: TensorSpec) -> np.ndarray:
        """Reads a small tensor into host memory: integers as they are, and any other type in F32."""
        return self._decode(spec.tensor).reshape(spec.shape)

    def finish(self, weights: Tree) -> Tree:
        """Waits for the weights, and then frees the pages of the files that they were copied from."""
        jax.block_until_ready(weights)
        self._copied.release()
        return weights

    def _load_tensor(self, spec: TensorSpec, shard: Shard, placement: Placement) -> Any:
        if spec.kind == Kind.MATRIX:
            return self._load_matrix(spec, shard, placement)
        if spec.kind == Kind.TABLE:
            return self._load_table(spec, placement)
        device = next(iter(placement.local_devices.values()), None)
        values = self._decode(spec.tensor, device).reshape(spec.shape)
        parts = [values]
        if shard.shape != spec.shape or not shard.is_replicated:
            parts = [values.take(np.concatenate(runs), shard.dimension) for runs in shard.runs]
        if spec.kind == Kind.TRANSPOSED:
            parts = [np.ascontiguousarray(part.T) for part in parts]
        return _put(parts, placement)

    def _load_matrix(self, spec: TensorSpec, shard: Shard, placement: Placement) -> WeightMatrix:
        backend = placement.backend
        shape = math.prod(shard.shape[:-1]), shard.shape[-1]
        size = shape[0] * spec.format.size(shape[1])
        files = self._in_place if backend.maps_weights else self._copied
        # A part is one run of the file's bytes if it is all of them, or one run of the outermost dimension.
        is_whole = shard.is_replicated and shard.shape == spec.shape
        is_outermost = math.prod(spec.shape[: shard.dimension]) == 1
        is_contiguous = is_whole or (is_outermost and max(map(len, shard.runs)) == 1)

        def bytes_before(index: int) -> int:
            return spec.format.size(index if shard.dimension == COLUMNS else index * spec.shape[-1])

        lead = 0  # how many bytes early a view must begin to be used in place
        if is_contiguous and _reads_in_place(backend, spec.format):
            lead = (spec.tensor.offset + bytes_before(shard.runs[0][0].start)) % _ALIGNMENT

        @functools.lru_cache(maxsize=1)  # devices share what is replicated
        def read_part(runs: tuple[range, ...]) -> np.ndarray:
            if is_contiguous:
                return files.view(spec.tensor, bytes_before(runs[0].start) - lead, lead + size)
            whole = self._copied.view(spec.tensor, 0, spec.tensor.nbytes)
            whole = whole.reshape(math.prod(spec.shape[: shard.dimension]), -1)
            pieces = [whole[:, bytes_before(run.start) : bytes_before(run.stop)] for run in runs]
            part = np.concatenate(pieces, axis=1, out=files.allocate(size).reshape(len(whole), -1))
            self._copied.release()
            return part.ravel()

        parts = []
        for index, device in placement.local_devices.items():
            runs = shard.runs[0 if shard.is_replicated else index]
            parts.append(backend.place(read_part(tuple(runs)), spec.format, shape, lead, device).data)
            if not backend.maps_weights:  # the part has been copied
                self.finish(parts[-1])
        data = placement.assemble(parts, backend.stored_shape(spec.format, shape, lead), np.uint8, shard.is_replicated)
        return WeightMatrix(data, spec.format, shape, lead, shard.collective, self._read_scales(spec))

    def _load_table(self, spec: TensorSpec, placement: Placement) -> WeightMatrix | HostTable:
        """Maps a table without reading it."""
        rows = MappedRows(spec.tensor)
        if spec.scale:
            return HostTable(rows, self._decode(spec.scale).item())
        if not _reads_in_place(placement.backend, spec.format):
            return HostTable(rows)
        # On the CPU, an array that starts at a page is not copied.
        return WeightMatrix(_put([rows.data], placement), spec.format, (spec.shape[0], spec.shape[1]), rows.lead)

    def _read_scales(self, spec: TensorSpec) -> tuple[float, ...]:
        if spec.scale is None:
            return ()
        values = self._decode(spec.scale)
        if not np.isfinite(values).all():
            raise ModelError(f"{spec.scale.path}: tensor {spec.scale.name!r} holds values that are not finite")
        return tuple(values.tolist())

    def _decode(self, tensor: Tensor, device: Any = None) -> np.ndarray:
        """Gives all of a tensor's values in one row."""
        data = self._copied.view(tensor, 0, tensor.nbytes).copy()
        if tensor.format.name in _PLAIN_TYPES:
            return data.view(_PLAIN_TYPES[tensor.format.name])
        return np.ravel(np.asarray(dequantize(tensor.format, jax.device_put(data, device))))


def _put(parts: Sequence[np.ndarray], placement: Placement) -> jax.Array:
    """Makes an array from a part for each device, or from one part for all."""
    replicated = len(parts) == 1
    placed = []
    for index, device in placement.local_devices.items():
        placed.append(jax.device_put(parts[0 if replicated else index], device))
    return placement.assemble(placed, parts[0].shape, parts[0].dtype, replicated)


def _reads_in_place(backend: Backend, format: Format) -> bool:
    return backend.maps_weights and backend.supports(matmul(format))
