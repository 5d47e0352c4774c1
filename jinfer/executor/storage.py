"""Arrays on a mesh whose first axis is a page or a slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jinfer.executor.mesh import DeviceMesh


class DeviceStorage:
    """Made from a pytree of one device's shapes. Programs that change it take it by donation, and their results
    replace it."""

    def __init__(self, shapes: Any, mesh: DeviceMesh, sharded: bool = True) -> None:
        (leaves, self.structure), self.mesh, index = jax.tree.flatten(shapes), mesh, np.int32(0)
        self.arrays: list[jax.Array] = []
        self.row_shapes: list[jax.ShapeDtypeStruct] = []
        if leaves:
            self.arrays = list(mesh.compile(partial(mesh.backend.reserve, tuple(leaves)), sharded=sharded).run())
            take = mesh.compile(mesh.backend.take_row, self.arrays, index, sharded=sharded)
            put = mesh.compile(mesh.backend.put_row, self.arrays, index, take.results, donate=(0,), sharded=sharded)
            self._take, self._put, self.row_shapes = take.run, put.run, take.results
        self.row_bytes = sum(array.nbytes // leaf.shape[0] for array, leaf in zip(self.arrays, leaves, strict=True))

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, self.arrays)

    @tree.setter
    def tree(self, tree: Any) -> None:
        self.arrays = jax.tree.leaves(tree)

    def read(self, place: int) -> Any:
        return self._take(self.arrays, np.int32(place)) if self.arrays else []

    def write(self, place: int, row: Any) -> None:
        if self.arrays:
            self.arrays = self._put(self.arrays, np.int32(place), row)


class JoinedStorage:
    """Storages whose rows are cached together: those of every mesh, the model's and its drafters'."""

    def __init__(self, parts: Sequence[DeviceStorage]) -> None:
        self._parts, self.row_bytes = parts, sum(part.row_bytes for part in parts)

    def read(self, place: int) -> Any:
        return [part.read(place) for part in self._parts]

    def write(self, place: int, row: Any) -> None:
        for part, own in zip(self._parts, row, strict=True):
            part.write(place, own)

    def to_host(self, row: Any) -> Any:
        return [part.mesh.save(own) for part, own in zip(self._parts, row, strict=True)]
