"""What the tensors and the cache of a model or a drafter take on one device of a group."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jinfer.backends.pallas.catalogue import exists, matmul
from jinfer.models.config import Config, is_matrix
from jinfer.models.decoder import ModelCache
from jinfer.planner.device_map import block_of
from jinfer.planner.sharding import local_config, part_shapes, parts_of
from jinfer.weights.header import Tensor
from pallas_kernels.target import Target

Types = tuple[str, str]


class Sizes:
    """Fitting asks the same few questions many times, so the answers are kept. `count` is the size of the group."""

    def __init__(
        self, config: Config, tensors: Sequence[Tensor], shapes: Callable[[Config, int, int, Types], ModelCache]
    ) -> None:
        self.config, self.tensors, self._shapes = config, {tensor.name: tensor for tensor in tensors}, shapes
        self._parts = functools.cache(functools.partial(parts_of, config, tensors))
        self.local, self.table = functools.cache(self._local), functools.cache(self._table)
        self._weights = functools.cache(self._weights_by_block)

    def cache_shapes(self, count: int, pages: int, slots: int, types: Types) -> ModelCache:
        return self._shapes(self.local(count), pages, slots, types)

    def held(self, name: str, target: Target | None, count: int) -> int:
        tensor = self.tensors[name]
        shapes = part_shapes(tensor, self.config, count) if self._parts(count) > 1 else [tensor.shape]
        return sum(_held_bytes(tensor, shape, target) for shape in shapes)

    def _local(self, count: int) -> Config:
        return local_config(self.config, count) if self._parts(count) > 1 else self.config

    def _table(self, target: Target | None, count: int, types: Types) -> np.ndarray:
        """[blocks, 3]: the bytes of each block's weights, of its share of a page, and of its share of a state."""
        weights, cache = self._weights(target, count), self.cache_shapes(count, 1, 1, types)
        table = np.stack([weights, 0 * weights, 0 * weights], axis=1)
        for column, arrays in enumerate([cache.kv, cache.states], 1):
            for layer, shapes in arrays.items():
                table[2 * layer, column] = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        return table

    def _weights_by_block(self, target: Target | None, count: int) -> np.ndarray:
        weights = np.zeros(2 * self.config.layers + 2, np.int64)
        for name in self.tensors:
            weights[block_of(name, self.config.layers)] += self.held(name, target, count)
        return weights


def _held_bytes(tensor: Tensor, shape: tuple[int, ...], target: Target | None) -> int:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if target and is_matrix(tensor.name) and exists(matmul(tensor.format)):
        from pallas_kernels.tiling import tiled_shape

        return math.prod(tiled_shape(tensor.format.name, rows, columns))
    return rows * tensor.format.size(columns)
