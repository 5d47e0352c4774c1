"""Places weights on the devices of a mesh."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jinfer.executor.mesh import DeviceMesh
from jinfer.ops.backend import Backend


@dataclass(frozen=True)
class MeshPlacement:
    """A `Placement` whose devices each hold their own part of a tensor. The parts are joined along the first axis."""

    mesh: DeviceMesh

    @property
    def backend(self) -> Backend:
        return self.mesh.backend

    @property
    def device_count(self) -> int:
        return len(self.mesh.devices)

    @property
    def local_devices(self) -> Mapping[int, Any]:
        local = self.mesh.sharded.addressable_devices
        return {index: device for index, device in enumerate(self.mesh.devices) if device in local}

    def assemble(self, parts: list[jax.Array], shape: tuple[int, ...], dtype: Any, replicated: bool) -> jax.Array:
        sharding = self.mesh.replicated
        if not replicated:
            sharding = self.mesh.sharded
            shape = self.device_count * shape[0], *shape[1:]
        return jax.make_array_from_single_device_arrays(shape, sharding, parts, dtype=np.dtype(dtype))
