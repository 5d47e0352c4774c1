"""Describes the tensors that layers take from a file, and checks them against its header. No weight is read."""

import enum
import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from jinfer.models.config import Config
from jinfer.models.sharding import COLUMNS, REPLICATED, ROWS, Sharding, device_runs
from jinfer.ops.collectives import Collective
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm
from jinfer.weights.decode import DECODERS
from jinfer.weights.formats import Format
from jinfer.weights.header import Header, Tensor

SCALED_TYPE = "NVFP4"  # only the reference applies a matrix's scales, and this type has no kernels


class Kind(enum.Enum):
    """What a tensor becomes when it is loaded."""

    MATRIX = enum.auto()  # a `WeightMatrix` that stays quantized, whose rows are all the leading axes
    FLOATS = enum.auto()  # an array in F32
    TRANSPOSED = enum.auto()  # an array in F32, with its axes reversed
    INTEGERS = enum.auto()  # nothing, since its spec reads and checks it
    TABLE = enum.auto()  # a table of embeddings that stays in its file, and is read by rows


class Shard(NamedTuple):
    """The runs of one `dimension` of a tensor that each device holds. With runs for one device, all hold those."""

    dimension: int
    runs: list[list[range]]
    shape: tuple[int, ...]  # of one device's part
    collective: Collective | None

    @property
    def is_replicated(self) -> bool:
        return len(self.runs) == 1


@dataclass(frozen=True)
class TensorSpec:
    """A tensor of a file, or some rows of a fused one. It stands in for its array in a pytree of weights."""

    tensor: Tensor
    shape: tuple[int, ...]  # of all the tensor, without a leading 1 that the file may add
    kind: Kind
    sharding: Sharding = REPLICATED
    rows: range | None = None
    scale: Tensor | None = None  # the factors that its decoded values are multiplied by

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def format(self) -> Format:
        return self.tensor.format

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return self.format.size(math.prod(self.shard(1).shape))

    def shard(self, devices: int) -> Shard:
        """Says what each of so many devices holds. The axes must have no `obstacle` to that."""
        dimension = self.sharding.dimension if len(self.shape) > 1 else COLUMNS
        span = self.rows or range(self.shape[dimension])
        runs = [[span]]
        if devices > 1 and self.sharding.axes:
            runs = device_runs(self.sharding.axes, span.start, devices)
        shape = list(self.shape)
        shape[dimension] = sum(map(len, runs[0]))
        return Shard(dimension, runs, tuple(shape), self.sharding.collective if len(runs) > 1 else None)


@dataclass(frozen=True)
class TensorScope:
    """Finds the tensors whose names start with a `prefix`, and refuses one that is missing or has another shape.

    Its methods give a `TensorSpec` where a layer has an array, so they are annotated with `Any`.
    """

    header: Header
    config: Config
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.header.tensors

    def within(self, prefix: str) -> "TensorScope":
        return TensorScope(self.header, self.config, self.prefix + prefix)

    def matrix(self, name: str, *shape: int, sharding: Sharding = REPLICATED, rows: range | None = None) -> Any:
        tensor = self.find(name, shape)
        return TensorSpec(tensor, shape, Kind.MATRIX, sharding, rows, self._scale_of(tensor))

    def floats(
        self,
        name: str,
        *shape: int,
        sharding: Sharding = REPLICATED,
        rows: range | None = None,
        transposed: bool = False,
    ) -> Any:
        kind = Kind.TRANSPOSED if transposed else Kind.FLOATS
        return TensorSpec(self.find(name, shape), shape, kind, sharding, rows)

    def integers(self, name: str, count: int) -> Any:
        return TensorSpec(self.find(name, (count,), types=("I32", "I64")), (count,), Kind.INTEGERS)

    def norm(self, name: str | None, size: int) -> RMSNorm:
        """Describes an RMS norm, or none if the `name` is None."""
        if name is None:
            return NO_NORM
        return RMSNorm(self.floats(f"{name}.weight", size), self.config.norm_epsilon)

    def linear(self, name: str, outputs: int, inputs: int, sharding: Sharding = REPLICATED) -> Linear:
        """Describes a matrix, and its bias if the file has one."""
        bias = None
        if f"{name}.bias" in self:
            # Where devices sum their products, the whole bias is added after the sum.
            bias_sharding = sharding if sharding.dimension == ROWS else REPLICATED
            bias = self.floats(f"{name}.bias", outputs, sharding=bias_sharding)
        return Linear(self.matrix(f"{name}.weight", outputs, inputs, sharding=sharding), bias)

    def linears(self, parts: Mapping[str, Sharding], inputs: int, fused: str) -> list[Linear]:
        """Describes matrices whose outputs are their shard axes. A file may stack them in one tensor, named `fused`."""
        outputs = {name: sum(axis.length for axis in sharding.axes) for name, sharding in parts.items()}
        if f"{fused}.weight" not in self:
            return [self.linear(name, outputs[name], inputs, sharding) for name, sharding in parts.items()]
        whole = self.matrix(f"{fused}.weight", sum(outputs.values()), inputs)
        linears = []
        start = 0
        for name, sharding in parts.items():
            linears.append(Linear(replace(whole, sharding=sharding, rows=range(start, start + outputs[name]))))
            start += outputs[name]
        return linears

    def find(self, name: str, shape: tuple[int, ...] | None = None, types: Container[str] = DECODERS) -> Tensor:
        """Gives the header's entry for a tensor, which must have one of these `types`, and the `shape` if any."""
        name = self.prefix + name
        tensor = self.header.tensors.get(name)
        if tensor is None:
            raise self.header.error(f"tensor {name!r} is missing")
        if shape and tensor.shape not in (shape, (1, *shape)):
            raise self.header.error(f"tensor {name!r} has the shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.format.name not in types:
            raise self.header.error(f"tensor {name!r} has the type {tensor.format.name}, which jinfer cannot run")
        return tensor

    def refuse_unused(self, tree: Any, ignored: tuple[str, ...] = ()) -> None:
        """Refuses a tensor that `tree` has no place for, since a model that ignored it would be quietly wrong.

        Tensors whose names start with one of the `ignored` prefixes may be left over.
        """
        used = set()
        for spec in tensors_in(tree):
            used.add(spec.name)
            if spec.scale:
                used.add(spec.scale.name)
            if spec.format.name == SCALED_TYPE:  # this scale serves only kernels that round their input to four bits
                used.add(spec.name.removesuffix(".weight") + ".input_scale")
        for name in self.header.tensors:
            if name.startswith(self.prefix) and name not in used and not name.startswith(ignored):
                raise self.header.error(f"tensor {name!r} has no place in the {self.config.architecture} architecture")

    def _scale_of(self, matrix: Tensor) -> Tensor | None:
        """Finds the factors that go with an NVFP4 matrix: one for all of it, or one for each expert."""
        if matrix.format.name != SCALED_TYPE:
            return None
        scale = self.header.tensors.get(matrix.name.removesuffix(".weight") + ".scale")
        experts = math.prod(matrix.shape[:-2])
        if scale and (scale.format.name != "F32" or math.prod(scale.shape) not in (1, experts)):
            raise self.header.error(f"tensor {scale.name!r} should be one number in F32, or one for each expert")
        return scale


def tensors_in(tree: Any) -> list[TensorSpec]:
    """Lists the tensors of a pytree of weights, each once."""
    return list(dict.fromkeys(leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, TensorSpec)))


def matrices_in(tensors: Iterable[TensorSpec]) -> list[TensorSpec]:
    return [tensor for tensor in tensors if tensor.kind == Kind.MATRIX]
