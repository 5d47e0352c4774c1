"""The bytes of a saved page or snapshot, and the fingerprint of all that they depend on."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.executor.mesh import DeviceMesh, DeviceStorage
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from jinfer.weights.fingerprint import fingerprint


class RowCodec:
    """Turns a page or a snapshot into bytes and back. It keeps only the shapes of the storages that it is given.

    The arrays lie end to end: the model's by layer, wherever the plan has put each, and then each drafter's. The first
    `model_parts` of the `parts` are the model's.
    """

    def __init__(self, parts: Sequence[DeviceStorage], model_parts: int) -> None:
        shapes, self._structure = jax.tree.flatten([part.row_shapes for part in parts])
        owners = []  # of each array: 0 for the model or a drafter's number, the layer, and the number of shards
        for index, part in enumerate(parts):
            model = max(0, 1 + index - model_parts)
            for path, _ in jax.tree.leaves_with_path(part.tree):
                owners.append((model, path[0].key, len(part.mesh.devices)))
        self.size = 0
        self.layout = []
        ranges = {}
        for index in sorted(range(len(shapes)), key=owners.__getitem__):
            shape = shapes[index]
            size = math.prod(shape.shape) * shape.dtype.itemsize
            ranges[index] = slice(self.size, self.size + size)
            self.size += size
            self.layout.append([*owners[index], shape.dtype.name, shape.shape])
        self._leaves = [(ranges[index], shape.dtype, shape.shape) for index, shape in enumerate(shapes)]
        self._has_gpu = any(part.mesh.devices[0].platform != "cpu" for part in parts)

    def pack(self, row: Any, into: np.ndarray) -> None:
        # A GPU's copies overlap if they are begun together. On the CPU that takes longer than the copying.
        arrays = jax.tree.leaves(jax.device_get(row) if self._has_gpu else row)
        for array, view in zip(arrays, self._views(into), strict=True):
            view[...] = np.asarray(array)

    def unpack(self, data: np.ndarray) -> Any:
        return jax.tree.unflatten(self._structure, self._views(data))

    def _views(self, data: np.ndarray) -> list[np.ndarray]:
        return [data[span].view(dtype).reshape(shape) for span, dtype, shape in self._leaves]


def fingerprint_of(
    plan: Plan, options: ModelOptions, meshes: Iterable[DeviceMesh], codecs: Mapping[str, RowCodec]
) -> str:
    """Hashes all that the saved bytes depend on.

    Any change here makes all that users have saved stale. A change in the meaning of the arrays must do just that.
    """
    facts = {
        "model": fingerprint(plan.header),
        "projector": plan.projector and fingerprint(plan.projector.header),
        "drafters": [[file.kind, fingerprint(file.header)] for file in plan.drafters],
        "rope": [options.rope_scaling, options.rope_scale, options.yarn_orig_ctx],
        "cache types": plan.kv_types,
        "kernels": sorted({mesh.backend.name for mesh in meshes}),
        "layouts": {kind: codec.layout for kind, codec in codecs.items()},
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
