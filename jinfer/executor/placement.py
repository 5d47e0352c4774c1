"""Hands out a file's tensors on the meshes of their blocks, each device with its part."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jinfer.executor.mesh import DeviceMesh
from jinfer.models.config import Config
from jinfer.models.loader import WeightLoader
from jinfer.ops.backend import Backend
from jinfer.ops.matrix import WeightMatrix, stored_shape
from jinfer.planner.sharding import Shard, cuts_of
from jinfer.weights.header import Header, Tensor

Tree = TypeVar("Tree")


class MeshPlacement(WeightLoader):
    """Only the parts of this process's devices are read. Arrays that are not tensors stay on the host until `bring`."""

    def __init__(
        self, header: Header, config: Config, load_mode: str, meshes: Mapping[Tensor, DeviceMesh], cuts: bool = True
    ) -> None:
        """It hands out the tensors that have `meshes`. Unless it `cuts` them, all are replicated."""
        super().__init__(header, config, Backend(), load_mode, list(meshes))  # each mesh has its own backend
        self._meshes, self._cuts = meshes, cuts
        self._loaders: dict[int, Callable[[DeviceMesh], Any]] = {}  # by the id of what they gave, which they keep alive

    def bring(self, tree: Tree, mesh: DeviceMesh) -> Tree:
        """The tree with all that came from this source on `mesh`, to which each tensor is loaded once."""

        def brought(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                return _array([leaf], mesh)
            return self._loaders[id(leaf)](mesh) if id(leaf) in self._loaders else leaf

        moved: Tree = jax.tree.map(brought, tree, is_leaf=lambda node: isinstance(node, WeightMatrix))
        return moved

    def array(self, values: np.ndarray) -> Any:
        return values

    def _matrix(self, tensor: Tensor, rows: range) -> Any:
        def load(mesh: DeviceMesh) -> WeightMatrix:
            cuts = self._cut(tensor, mesh)
            # Some rows of a tensor that the table does not cut are replicated.
            usual = Shard(-2, rows, [[rows]]) if len(rows) < math.prod(tensor.shape[:-1]) else cuts[0]
            return self._parts(tensor, next((cut for cut in cuts if cut.span == rows), usual), mesh)

        return self._hand_out(tensor, load)

    def _floats(self, tensor: Tensor, shape: tuple[int, ...]) -> Any:
        def load(mesh: DeviceMesh) -> jax.Array:
            (cut,) = self._cut(tensor, mesh)
            values = self._values(tensor, shape, next(iter(_local(mesh).values()), None))
            parts = [values.take(np.concatenate(runs), cut.axis) for runs in cut.runs] if cut.is_own else [values]
            return _array([np.ascontiguousarray(part.T) for part in parts], mesh)

        return self._hand_out(tensor, load)

    def _few_rows(self, tensor: Tensor, rows: range) -> Any:
        def load(mesh: DeviceMesh) -> jax.Array:
            shape, device = (len(rows), tensor.shape[-1]), next(iter(_local(mesh).values()), None)
            return _array([self._values(tensor, shape, device, rows.start)], mesh)

        return self._hand_out(tensor, load)

    def _backend_of(self, name: str) -> Backend:
        return self._meshes[self._tensors[name]].backend

    def _in_place(self, data: np.ndarray, beside: str) -> jax.Array:
        return _array([data], self._meshes[self._tensors[beside]])

    def _hand_out(self, tensor: Tensor, load: Callable[[DeviceMesh], Any]) -> Any:
        load = functools.cache(load)
        self._loaders[id(weights := load(self._meshes[tensor]))] = load
        return weights

    def _cut(self, tensor: Tensor, mesh: DeviceMesh) -> list[Shard]:
        return cuts_of(tensor, self.config, len(mesh.devices) if self._cuts else 1)

    def _parts(self, tensor: Tensor, cut: Shard, mesh: DeviceMesh) -> WeightMatrix:
        *leading, columns = cut.shape(tensor)
        shape, backend, format = (math.prod(leading), columns), mesh.backend, tensor.format
        starts, size = [cut.bytes(tensor, runs[0].start) for runs in cut.runs], shape[0] * format.size(columns)
        offset = self._lead(tensor, starts[0], backend) if cut.is_contiguous(tensor) else 0
        files = self._files_for(backend)

        @functools.lru_cache(maxsize=1)  # devices share what is replicated
        def read(runs: tuple[range, ...]) -> np.ndarray:
            if cut.is_contiguous(tensor):
                return files.view(tensor, cut.bytes(tensor, runs[0].start) - offset, offset + size)
            whole = self._passing.view(tensor, 0, tensor.nbytes).reshape(math.prod(tensor.shape[: cut.axis]), -1)
            pieces = [whole[:, cut.bytes(tensor, run.start) : cut.bytes(tensor, run.stop)] for run in runs]
            part = np.concatenate(pieces, axis=1, out=files.allocate(size).reshape(len(whole), -1)).ravel()
            self._passing.release()
            return part

        parts = [
            self.place(read(tuple(cut.runs[index * cut.is_own])), format, shape, offset, backend, device).data
            for index, device in _local(mesh).items()
        ]
        data = _joined(parts, stored_shape(format, shape, backend, offset), np.uint8, mesh, cut.is_own)
        return WeightMatrix(data, format, shape, offset, cut.join, self._scales(tensor))


def _local(mesh: DeviceMesh) -> dict[int, Any]:
    """This process's devices, by their place in the mesh."""
    return {index: device for index, device in enumerate(mesh.devices) if device in mesh.sharded.addressable_devices}


def _array(parts: Sequence[np.ndarray], mesh: DeviceMesh) -> jax.Array:
    """From a part for each device, or from one for all."""
    placed = [jax.device_put(parts[index % len(parts)], device) for index, device in _local(mesh).items()]
    return _joined(placed, parts[0].shape, parts[0].dtype, mesh, len(parts) > 1)


def _joined(parts: list[jax.Array], shape: tuple[int, ...], dtype: Any, mesh: DeviceMesh, is_own: bool) -> jax.Array:
    shape, sharding = ((len(mesh.devices) * shape[0], *shape[1:]), mesh.sharded) if is_own else (shape, mesh.replicated)
    return jax.make_array_from_single_device_arrays(shape, sharding, parts, dtype=np.dtype(dtype))
