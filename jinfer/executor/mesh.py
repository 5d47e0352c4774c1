"""A set of devices that run one program, and the arrays that they keep. With several, layers are tensor parallel.

Every program is compiled through its mesh, and every array arrives through it. An array is either replicated on the
devices, or sharded along its first axis. A function is written for one device, and sees only its shard.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jinfer.devices import transfers
from jinfer.ops.backend import Backend
from jinfer.ops.collectives import AXIS

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Program:
    run: Any  # the compiled function
    results: Any  # the shapes of its results


class DeviceMesh:
    """Compiles programs for a group of devices, and moves arrays to them."""

    def __init__(self, devices: Sequence[Any], backend: Backend, prefill_backend: Backend, skips_padding: bool) -> None:
        self.devices = devices
        self.backend = backend
        self.prefill_backend = prefill_backend
        self.skips_padding = skips_padding  # XLA, unlike the kernels, computes every row of its bucket
        self.replicated: Any = jax.sharding.SingleDeviceSharding(devices[0])
        self.sharded: Any = self.replicated
        if len(devices) > 1:
            mesh = jax.sharding.Mesh(devices, (AXIS,))
            self.replicated = jax.NamedSharding(mesh, jax.P())
            self.sharded = jax.NamedSharding(mesh, jax.P(AXIS))
        self.programs: dict[Any, Program] = {}

    def compile(
        self, function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = (), sharded: Any = False
    ) -> Program:
        """Compiles a function for arrays or shapes. `sharded` says which results are, as a prefix of their pytree.

        The same function on the same shapes gives the same program, which is why waking compiles nothing. So a
        function must not be made anew for each call, unless by `functools.partial`.
        """
        leaves, tree = jax.tree.flatten(arguments)
        shapes = tuple(self._shape_of(leaf) for leaf in leaves)
        key = _identity(function), tree, (shapes, donate, sharded)
        if key not in self.programs:
            arguments = jax.tree.unflatten(tree, shapes)
            shardings = jax.tree.map(self._sharding, sharded)
            if len(self.devices) > 1:
                function = jax.shard_map(
                    function,
                    mesh=self.sharded.mesh,
                    in_specs=jax.tree.map(lambda shape: shape.sharding.spec, arguments),
                    out_specs=jax.tree.map(lambda sharding: sharding.spec, shardings),
                    check_vma=False,
                )
            jitted = jax.jit(function, donate_argnums=donate, out_shardings=shardings)
            self.programs[key] = self._build(jitted, arguments)
        return self.programs[key]

    def take(self, tree: Tree, source: "DeviceMesh") -> Tree:
        """Brings replicated arrays from another mesh, without waiting for them."""
        return tree if source is self else self.put(tree)

    def put(self, tree: Tree) -> Tree:
        """Replicates arrays on the devices. Programs take NumPy arrays too, so it pays only if several read them."""
        moved: Tree = transfers.put(tree, self.replicated)
        return moved

    def save(self, tree: Any) -> Any:
        """Returns a copy in host memory, which a program takes in place of the arrays."""
        return jax.device_get(tree)

    def _build(self, jitted: Any, arguments: tuple[Any, ...]) -> Program:
        device = min(self.replicated.addressable_devices or self.devices, key=self.devices.index)
        # The plan has made room for every temporary, but on a full GPU XLA would compute small arrays again and again.
        options = {"xla_disable_hlo_passes": "rematerialization"} if device.platform == "gpu" else None
        with jax.default_device(device):  # which is where Mosaic looks for the architecture
            compiled = jitted.lower(*arguments).compile(compiler_options=options)
        results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), compiled.out_info)
        return Program(compiled, results)

    def _shape_of(self, leaf: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(leaf, "sharding", None)
        is_sharded = isinstance(sharding, jax.NamedSharding) and AXIS in sharding.spec
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding(is_sharded))

    def _sharding(self, is_sharded: bool) -> Any:
        return self.sharded if is_sharded else self.replicated


class DeviceStorage:
    """Arrays on a mesh whose first axis is a page or a slot. They are allocated from a pytree of one device's shapes.

    A program that changes them takes them by donation, and its results replace them.
    """

    def __init__(self, shapes: Any, mesh: DeviceMesh, sharded: bool = True) -> None:
        leaves, self.structure = jax.tree.flatten(shapes)
        self.mesh = mesh
        self.arrays: list[jax.Array] = []
        self.row_shapes: list[jax.ShapeDtypeStruct] = []
        if leaves:
            allocate = functools.partial(mesh.backend.reserve, tuple(leaves))
            index = np.int32(0)
            self.arrays = list(mesh.compile(allocate, sharded=sharded).run())
            self._read = mesh.compile(mesh.backend.take_row, self.arrays, index, sharded=sharded)
            self.row_shapes = self._read.results
            inputs = self.arrays, index, self.row_shapes
            self._write = mesh.compile(mesh.backend.put_row, *inputs, donate=(0,), sharded=sharded)
        self.row_bytes = sum(array.nbytes // leaf.shape[0] for array, leaf in zip(self.arrays, leaves, strict=True))

    @property
    def tree(self) -> Any:
        return jax.tree.unflatten(self.structure, self.arrays)

    @tree.setter
    def tree(self, tree: Any) -> None:
        self.arrays = jax.tree.leaves(tree)

    def read(self, index: int) -> Any:
        return self._read.run(self.arrays, np.int32(index)) if self.arrays else []

    def write(self, index: int, row: Any) -> None:
        if self.arrays:
            self.arrays = self._write.run(self.arrays, np.int32(index), row)


class JoinedStorage:
    """Storages whose rows are cached together: those of every mesh, the model's first and then its drafters'."""

    def __init__(self, parts: Sequence[DeviceStorage]) -> None:
        self.parts = parts
        self.row_bytes = sum(part.row_bytes for part in parts)

    def read(self, index: int) -> Any:
        return [part.read(index) for part in self.parts]

    def write(self, index: int, row: Any) -> None:
        for part, arrays in zip(self.parts, row, strict=True):
            part.write(index, arrays)

    def to_host(self, row: Any) -> Any:
        return [part.mesh.save(arrays) for part, arrays in zip(self.parts, row, strict=True)]


class _Partial(NamedTuple):
    """The parts of a `functools.partial`, in a form that compares by value."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


def _identity(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return _Partial(function.func, tuple(map(_identity, function.args)), tuple(function.keywords.items()))
    return function
