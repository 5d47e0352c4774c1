"""The bytes that the tensors and the cache of a model or a drafter take on one device of a group."""

import functools
import math
from collections.abc import Mapping

import jax
import numpy as np

from jinfer.models.config import Config
from jinfer.models.decoder import EMBEDDING, ModelCache
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.layers.base import CacheSize, KVTypes
from jinfer.models.specs import ModelSpec, NetworkSpec
from jinfer.models.tensors import Kind, TensorSpec
from jinfer.ops.backend import Backend
from jinfer.planner.sharding import local_config, refusal


class Sizes:
    """Sizes on one of `count` devices. Fitting asks the same few questions many times, so the answers are cached."""

    def __init__(self, spec: NetworkSpec, tensors: Mapping[TensorSpec, int]) -> None:
        self.spec = spec
        self.config = spec.config
        self.tensors = tensors  # those that take memory, each with the sublayer that it is counted in
        self.shards = functools.cache(self._shards)
        self.local = functools.cache(self._local)
        self.table = functools.cache(self._table)
        self._weights = functools.cache(self._weights_by_sublayer)

    @classmethod
    def of_model(cls, spec: ModelSpec) -> "Sizes":
        """Counts a tied embedding only as the embedding, and leaves out a table that stays in its file."""
        sublayers: dict[TensorSpec, int] = {}
        for sublayer, tensors in spec.tensors_by_sublayer.items():
            for tensor in tensors:
                if tensor.kind != Kind.TABLE:
                    sublayers.setdefault(tensor, sublayer)
        return cls(spec, sublayers)

    @classmethod
    def of_drafter(cls, file: DraftFile) -> "Sizes":
        """Counts all of a drafter as one sublayer, since it is never divided by layers."""
        return cls(file.spec, {tensor: EMBEDDING for tensor in file.tensors if tensor.kind != Kind.TABLE})

    def cache_shapes(self, count: int, pages: int, slots: int, kv_types: KVTypes) -> ModelCache:
        return self.spec.cache_shapes(CacheSize(pages, slots, kv_types, self.shards(count)))

    def tensor_bytes(self, tensor: TensorSpec, backend: Backend, count: int) -> int:
        shape = tensor.shard(self.shards(count)).shape
        rows = math.prod(shape[:-1])
        if tensor.kind == Kind.MATRIX:
            return backend.weight_bytes(tensor.format, (rows, shape[-1]))
        return rows * tensor.format.size(shape[-1])

    def _shards(self, count: int) -> int:
        """Gives the number of parts that the tensors are divided into. A drafter that does not divide is replicated."""
        return 1 if refusal(self.tensors, count) else count

    def _local(self, count: int) -> Config:
        return local_config(self.config, count) if self.shards(count) > 1 else self.config

    def _table(self, backend: Backend, count: int, kv_types: KVTypes) -> np.ndarray:
        """Gives [sublayers, 3]: the bytes of each one's weights, of its share of a page, and of its share of a state.

        The head's row is the last but one, and the embedding's is the last.
        """
        weights = self._weights(backend, count)
        cache = self.cache_shapes(count, pages=1, slots=1, kv_types=kv_types)
        table = np.zeros((len(weights), 3), np.int64)
        table[:, 0] = weights
        for column, arrays in enumerate([cache.kv, cache.states], 1):
            for layer, shapes in arrays.items():
                table[2 * layer, column] = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        return table

    def _weights_by_sublayer(self, backend: Backend, count: int) -> np.ndarray:
        weights = np.zeros(2 * len(self.spec.layers) + 2, np.int64)
        for tensor, sublayer in self.tensors.items():
            weights[sublayer] += self.tensor_bytes(tensor, backend, count)
        return weights
