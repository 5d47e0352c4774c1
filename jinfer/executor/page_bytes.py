"""The bytes of a saved page or snapshot, and the fingerprint of all that they depend on."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.storage import DeviceStorage
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from jinfer.weights.fingerprint import fingerprint


class RowCodec:
    """A row's arrays, end to end: the model's by layer, wherever the plan has put each, and then each drafter's.

    The first `model_parts` of the `parts` are the model's. It keeps only their shapes.
    """

    def __init__(self, parts: Sequence[DeviceStorage], model_parts: int) -> None:
        likes, self._structure = jax.tree.flatten([part.row_shapes for part in parts])
        owners = [
            (max(0, 1 + index - model_parts), path[0].key, len(part.mesh.devices))
            for index, part in enumerate(parts)
            for path, _ in jax.tree.leaves_with_path(part.tree)
        ]
        order = sorted(range(len(likes)), key=owners.__getitem__)
        ends = [0, *itertools.accumulate(math.prod(likes[i].shape) * likes[i].dtype.itemsize for i in order)]
        places = dict(zip(order, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self._leaves = [(places[index], like.dtype, like.shape) for index, like in enumerate(likes)]
        self._has_gpu = any(part.mesh.devices[0].platform != "cpu" for part in parts)
        self.size, self.layout = ends[-1], [[*owners[i], likes[i].dtype.name, likes[i].shape] for i in order]

    def pack(self, row: Any, into: np.ndarray) -> None:
        # A GPU's copies overlap if they are begun together. On the CPU that takes longer than the copying.
        arrays = jax.tree.leaves(jax.device_get(row) if self._has_gpu else row)
        for array, place in zip(arrays, self._views(into), strict=True):
            place[...] = np.asarray(array)

    def unpack(self, data: np.ndarray) -> Any:
        return jax.tree.unflatten(self._structure, self._views(data))

    def _views(self, data: np.ndarray) -> list[np.ndarray]:
        return [data[place].view(dtype).reshape(shape) for place, dtype, shape in self._leaves]


def fingerprint_of(
    plan: Plan, options: ModelOptions, meshes: Iterable[DeviceMesh], packings: Mapping[str, RowCodec]
) -> str:
    """Any change here makes all that users have saved stale. Arrays that change their meaning must do just that."""
    facts = {
        "model": fingerprint(plan.header),
        "projector": plan.projector and fingerprint(plan.projector.header),
        "drafters": [[file.kind, fingerprint(file.header)] for file in plan.drafters],
        "rope": [options.rope_scaling, options.rope_scale, options.yarn_orig_ctx],
        "cache types": plan.kv_types,
        "kernels": sorted({mesh.backend.name for mesh in meshes}),
        "layouts": {kind: packing.layout for kind, packing in packings.items()},
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
