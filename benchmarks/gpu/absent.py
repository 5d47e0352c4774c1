"""Builds the engine on GPUs that are not there. Arrays are only shapes, and a program is compiled when asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import jax

from jinfer.executor.executor import Executor
from jinfer.executor.mesh import DeviceMesh, Program
from jinfer.executor.placement import MeshPlacement
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.executor.weights import Opened, load_planned
from jinfer.models.model import Model
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan


class Shape(jax.ShapeDtypeStruct):
    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(eq=False)
class Wanted:
    """A program that the engine has asked for."""

    name: str
    arguments: tuple[Any, ...]
    donated: list[Any]
    compile: Callable[[], Any]

    @property
    def rows(self) -> int:
        """Of its batch, or of what it takes in place of one."""
        first = self.arguments[0]
        if self.name in ("logits", "feed"):
            return len(self.arguments[2] if self.name == "logits" else first["tokens"])
        return len(next((argument.tokens for argument in self.arguments if isinstance(argument, Batch)), first))


class AbsentMesh(DeviceMesh):
    def __init__(self, devices: Sequence[Any], backend: Backend) -> None:
        super().__init__(devices, backend, backend, skips_padding=True)
        self.wanted: list[Wanted] = []

    def compile(
        self, function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = (), sharded: Any = False
    ) -> Program:
        self._asked = getattr(function, "func", function).__name__.lstrip("_"), donate
        return super().compile(function, *arguments, donate=donate, sharded=sharded)

    def put(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=self.replicated), tree)

    def _build(self, jitted: Any, arguments: tuple[Any, ...]) -> Program:
        name, donate = self._asked
        build = super()._build
        self.wanted.append(
            Wanted(name, arguments, [arguments[i] for i in donate], lambda: build(jitted, arguments).run)
        )
        results = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=x.sharding), jitted.eval_shape(*arguments))
        return Program(lambda *_: results, results)


def build_engine(plan: Plan, mesh: AbsentMesh) -> Model:
    """Leaves its programs in `mesh.wanted`. No matrix is read, as for the devices of another host."""

    def array(shape: tuple[int, ...], sharding: Any, _: Any, dtype: Any) -> Shape:
        return Shape(shape, dtype, sharding=sharding)

    with (
        mock.patch.object(MeshPlacement, "local_devices", {}),
        mock.patch("jax.make_array_from_single_device_arrays", array),
    ):
        model, meshes = load_planned(plan, ModelOptions(), lambda *_: Opened(mesh, []))
    Executor(model, plan, meshes, StepCostModel([]))
    return model
