"""A device mesh that may span hosts. This host has all of its devices, some, or none."""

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

    def __init__(self, like: Any, replicator: CallReplicator) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.sharding = like.sharding
        self._replicator = replicator
        self._value: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * int(self.dtype.itemsize)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._value is None:
            self._value = self._replicator.fetch(self)
        return np.array(self._value, dtype, copy=copy)

    def block_until_ready(self) -> None:
        self._replicator.fetch(self, only_wait=True)

    def copy_to_host_async(self) -> None:
        pass


class SavedShards:
    """A copy of this host's shards of an array, in host memory."""

    def __init__(self, array: Any) -> None:
        self._shape = array.shape
        self._sharding = array.sharding
        shards = array.addressable_shards if isinstance(array, jax.Array) else []
        self._shards = {shard.device: np.asarray(shard.data) for shard in shards}

    def restore(self) -> jax.Array:
        shards = [jax.device_put(shard, device) for device, shard in self._shards.items()]
        return jax.make_array_from_single_device_arrays(self._shape, self._sharding, shards)


class MultiHostMesh(DeviceMesh):
    """A mesh whose programs and transfers are repeated on every host that has one of its devices."""

    def __init__(
        self,
        replicator: CallReplicator,
        devices: Sequence[Any],
        backend: Backend,
        prefill_backend: Backend,
        skips_padding: bool,
    ) -> None:
        super().__init__(devices, backend, prefill_backend, skips_padding)
        self._replicator = replicator
        self._hosts = frozenset(device.process_index for device in devices)
        self._local_devices = [device for device in devices if device.process_index == replicator.transport.index]
        self._put = replicator.replicate(lambda leaves: list(map(self._place, leaves)), self._hosts)
        self._save = replicator.replicate(lambda leaves: list(map(SavedShards, leaves)), self._hosts)

    def compile(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Program:
        program = super().compile(function, *arguments, **options)
        leaves, tree = jax.tree.flatten(arguments)
        self._replicator.register(leaves, self._hosts)

        def run(leaves: list[Any]) -> Any:
            if not self._local_devices:
                return jax.tree.map(lambda result: RemoteArray(result, self._replicator), program.results)
            arrays = [leaf.restore() if isinstance(leaf, SavedShards) else leaf for leaf in leaves]
            return program.run(*jax.tree.unflatten(tree, arrays))

        replicated_run = self._replicator.replicate(run, self._hosts)
        return Program(lambda *arguments: replicated_run(jax.tree.leaves(arguments)), program.results)

    def put(self, tree: Tree) -> Tree:
        """Copies arrays to this mesh. One that some of its hosts lack goes through host 0, which waits for it."""
        leaves, structure = jax.tree.flatten(tree)
        sendable = [leaf if self._hosts <= self._replicator.hosts_of(leaf) else np.asarray(leaf) for leaf in leaves]
        moved: Tree = jax.tree.unflatten(structure, self._put(sendable))
        return moved

    def save(self, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, self._save(leaves))

    def _place(self, leaf: Any) -> Any:
        """Copies an array to the local devices. `jax.device_put` would compare the hosts' values, in a collective."""
        if not self._local_devices:
            return RemoteArray(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.replicated), self._replicator)
        copy = leaf.addressable_data(0) if isinstance(leaf, jax.Array) else leaf
        parts = [transfers.put(copy, jax.sharding.SingleDeviceSharding(device)) for device in self._local_devices]
        return jax.make_array_from_single_device_arrays(leaf.shape, self.replicated, parts)

    def _build(self, jitted: Any, arguments: tuple[Any, ...]) -> Program:
        if not self._local_devices:
            return Program(None, jitted.eval_shape(*arguments))
        return super()._build(jitted, arguments)
