"""A mesh of which this host has all the devices, some, or none."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jinfer.devices import transfers
from jinfer.distributed.replicator import CallReplicator
from jinfer.executor.mesh import DeviceMesh, Program, Tree
from jinfer.ops.backend import Backend


class RemoteArray:
    """Stands for an array that only other hosts have, with as much of an array's interface as the engine uses."""

    def __init__(self, like: Any, mirror: CallReplicator) -> None:
        self.shape, self.dtype, self.sharding, self._mirror = like.shape, like.dtype, like.sharding, mirror
        self._value: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * int(self.dtype.itemsize)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._value is None:
            self._value = self._mirror.fetch(self)
        return np.array(self._value, dtype, copy=copy)

    def block_until_ready(self) -> None:
        self._mirror.fetch(self, only_wait=True)

    def copy_to_host_async(self) -> None:
        pass


class Saved:
    """This host's parts of an array, in its own memory."""

    def __init__(self, array: Any) -> None:
        self._shape, self._sharding = array.shape, array.sharding
        shards = array.addressable_shards if isinstance(array, jax.Array) else []
        self._parts = {shard.device: np.asarray(shard.data) for shard in shards}

    def restore(self) -> jax.Array:
        parts = [jax.device_put(part, device) for device, part in self._parts.items()]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, parts)


class MultiHostMesh(DeviceMesh):
    def __init__(
        self,
        mirror: CallReplicator,
        devices: Sequence[Any],
        backend: Backend,
        prefill_backend: Backend,
        skips_padding: bool,
    ) -> None:
        super().__init__(devices, backend, prefill_backend, skips_padding)
        self._mirror, self._hosts = mirror, frozenset(device.process_index for device in devices)
        self._local = [device for device in devices if device.process_index == mirror.link.index]
        self._put = mirror.share(lambda leaves: list(map(self._place, leaves)), self._hosts)
        self._save = mirror.share(lambda leaves: list(map(Saved, leaves)), self._hosts)

    def compile(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Program:
        program, (leaves, tree) = super().compile(function, *arguments, **options), jax.tree.flatten(arguments)
        self._mirror.enrol(leaves, self._hosts)

        def run(leaves: list[Any]) -> Any:
            if not self._local:
                return jax.tree.map(lambda result: RemoteArray(result, self._mirror), program.results)
            arrays = [leaf.restore() if isinstance(leaf, Saved) else leaf for leaf in leaves]
            return program.run(*jax.tree.unflatten(tree, arrays))

        shared = self._mirror.share(run, self._hosts)
        return Program(lambda *arguments: shared(jax.tree.leaves(arguments)), program.results)

    def put(self, tree: Tree) -> Tree:
        """What some host of this mesh lacks goes by way of the first, which waits for it."""
        leaves, structure = jax.tree.flatten(tree)
        near = [leaf if self._hosts <= self._mirror.hosts_of(leaf) else np.asarray(leaf) for leaf in leaves]
        moved: Tree = jax.tree.unflatten(structure, self._put(near))
        return moved

    def save(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, self._save(leaves))

    def _place(self, leaf: Any) -> Any:
        """JAX's own `device_put` to several hosts would compare their values, in a collective."""
        if not self._local:
            return RemoteArray(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.replicated), self._mirror)
        copy = leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf
        parts = [transfers.put(copy, jax.sharding.SingleDeviceSharding(device)) for device in self._local]
        return jax.make_array_from_single_device_arrays(leaf.shape, self.replicated, parts)

    def _build(self, jitted: Any, arguments: tuple[Any, ...]) -> Program:
        return super()._build(jitted, arguments) if self._local else Program(None, jitted.eval_shape(*arguments))
