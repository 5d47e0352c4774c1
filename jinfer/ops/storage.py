"""Arrays on the device whose first axis is a page or a slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from jinfer.ops.backend import Backend
from jinfer.ops.buffers import put_row, reserve, take_row


class DeviceStorage:
    """Made from a pytree of shapes. Programs that change it take it by donation, and their results replace it."""

    def __init__(self, shapes: Any, backend: Backend) -> None:
        leaves, self.structure = jax.tree.flatten(shapes)
        self.arrays: list[jax.Array] = jax.jit(partial(reserve, leaves, backend))() if leaves else []
        self.row_bytes = sum(array.nbytes // len(array) for array in self.arrays)
        row, index = [jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype) for leaf in leaves], np.int32(0)
        if leaves:
            self._take = jax.jit(partial(take_row, backend=backend)).lower(leaves, index).compile()
            self._put = jax.jit(partial(put_row, backend=backend), donate_argnums=0).lower(leaves, index, row).compile()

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


class Joined:
    """Storages whose rows are cached together: the model's and its drafters'."""

    def __init__(self, parts: Sequence[DeviceStorage]) -> None:
        self._parts, self.row_bytes = parts, sum(part.row_bytes for part in parts)

    def read(self, place: int) -> Any:
        return [part.read(place) for part in self._parts]

    def write(self, place: int, row: Any) -> None:
        for part, own in zip(self._parts, row, strict=True):
            part.write(place, own)

    def to_host(self, row: Any) -> Any:
        return jax.device_get(row)
