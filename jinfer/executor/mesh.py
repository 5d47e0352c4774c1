"""A group of devices at work. Every program is compiled through its mesh, and every array arrives through it.

An array is either whole, the same on each device of the group, or own: each device has a part, and the parts are joined
along the first axis. A function is written for one device, and sees only its part.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax

from jinfer.devices import transfers
from jinfer.ops.backend import Backend
from jinfer.ops.collectives import AXIS

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Program:
    run: Any  # compiled
    results: Any  # their shapes


class DeviceMesh:
    def __init__(self, devices: Sequence[Any], backend: Backend, prefill_backend: Backend, skips_padding: bool) -> None:
        self.devices, self.backend, self.prefill_backend = devices, backend, prefill_backend
        self.skips_padding = skips_padding  # XLA, unlike the kernels, computes every row of its bucket
        self.replicated: Any = jax.sharding.SingleDeviceSharding(devices[0])
        self.sharded: Any = self.replicated
        if len(devices) > 1:
            mesh = jax.sharding.Mesh(devices, (AXIS,))
            self.replicated, self.sharded = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P(AXIS))
        self.programs: dict[Any, Program] = {}

    def compile(
        self, function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = (), sharded: Any = False
    ) -> Program:
        """`arguments` are arrays or shapes. `own` says which results are, as a prefix of their tree.

        The same function on the same shapes gives the same program, which is how waking compiles nothing. So a
        function must not be made anew for each call, unless by `functools.partial`.
        """
        leaves, tree = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding(leaf)) for leaf in leaves)
        if (key := (_identity(function), tree, (shapes, donate, sharded))) not in self.programs:
            arguments, shardings = jax.tree.unflatten(tree, shapes), jax.tree.map(self._either, sharded)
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
        """Brings whole arrays from another mesh, without waiting for them."""
        return tree if source is self else self.put(tree)

    def put(self, tree: Tree) -> Tree:
        """A program also takes NumPy's arrays, so this is only for those that several programs will read."""
        moved: Tree = transfers.put(tree, self.replicated)
        return moved

    def save(self, tree: Any) -> Any:
        """A copy in host memory, which a program takes in place of the arrays."""
        return jax.device_get(tree)

    def _build(self, jitted: Any, arguments: tuple[Any, ...]) -> Program:
        device = min(self.replicated.addressable_devices or self.devices, key=self.devices.index)
        with jax.default_device(device):  # which is where Mosaic looks for the architecture
            compiled = jitted.lower(*arguments).compile()
        results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), compiled.out_info)
        return Program(compiled, results)

    def _sharding(self, leaf: Any) -> Any:
        sharding = getattr(leaf, "sharding", None)
        return self._either(isinstance(sharding, jax.NamedSharding) and AXIS in sharding.spec)

    def _either(self, is_own: bool) -> Any:
        return self.sharded if is_own else self.replicated


class _Partial(NamedTuple):
    """Unlike functools', it equals another of the same parts."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


def _identity(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return _Partial(function.func, tuple(map(_identity, function.args)), tuple(function.keywords.items()))
    return function
