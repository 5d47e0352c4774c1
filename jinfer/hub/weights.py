"""A tensor of the GGUF file to be, and where a checkpoint keeps its values."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jinfer.hub.checkpoint import Stored

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

Shape = tuple[int, ...]
Rearrange = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ExpertTensors:
    """The gate, up or down matrices of the experts in `module`. A checkpoint stacks them, or keeps each apart."""

    module: str
    role: str

    @property
    def stacked(self) -> str:
        return f"{self.module}.{'down' if self.role == 'down' else 'gate_up'}_proj"

    def single(self, expert: int) -> str:
        return f"{self.module}.{expert}.{self.role}_proj.weight"

    def __repr__(self) -> str:
        return repr(f"{self.module}.*.{self.role}_proj")


@dataclass(frozen=True)
class Shards:
    """A table whose rows a checkpoint may cut into `module`.shard_0, shard_1 and so on."""

    module: str

    def __repr__(self) -> str:
        return repr(f"{self.module}.shard_*")


@dataclass(frozen=True)
class Weight:
    """`source` is the name in the checkpoint, or those of matrices that stand side by side, or the values.

    `rearrange` gets the whole tensor in its stored type and shape, and gives it in `shape`.
    """

    name: str
    source: str | tuple[str, ...] | ExpertTensors | Shards | np.ndarray
    shape: Shape
    rearrange: Rearrange | None = None
    stored_shape: Shape | None = None
    always_f32: bool = False


@dataclass(frozen=True)
class Assembled:
    """A tensor that is put together from stored ones, a slice of its first axis at a time."""

    shape: Shape
    read: Callable[[slice], np.ndarray]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read(rows)


Values = Stored | Assembled | np.ndarray


def locate(weight: Weight, stored: dict[str, Stored], take: Callable[[str, Shape], Stored]) -> Values:
    """The values of `weight`. `take` gives a stored tensor that must be there, in the given shape."""
    source = weight.source
    if isinstance(source, str):
        return take(source, weight.stored_shape or weight.shape)
    if isinstance(source, np.ndarray):
        return source
    if isinstance(source, tuple):
        sides = [take(name, (weight.shape[0], weight.shape[1] // len(source))) for name in source]
        return Assembled(weight.shape, lambda rows: np.hstack([side[rows] for side in sides]))
    if isinstance(source, Shards):
        return _join(source.module, weight.shape, stored, take)
    count, rows, columns = weight.shape
    if source.stacked not in stored:
        parts = [take(source.single(expert), (rows, columns)) for expert in range(count)]
        return Assembled(weight.shape, lambda experts: np.stack([part[:] for part in parts[experts]]))
    if source.role == "down":
        return take(source.stacked, weight.shape)
    both, first = take(source.stacked, (count, 2 * rows, columns)), rows if source.role == "up" else 0
    return Assembled(weight.shape, lambda experts: both[experts][:, first : first + rows])


def _join(module: str, shape: Shape, stored: dict[str, Stored], take: Callable[[str, Shape], Stored]) -> Values:
    if f"{module}.weight" in stored:
        return take(f"{module}.weight", shape)
    shards, starts = list[Stored](), [0]
    while (left := shape[0] - starts[-1]) > 0:
        name = f"{module}.shard_{len(shards)}.weight"
        length = stored[name].shape[:1] if name in stored else ()
        shards.append(take(name, (min([left, *length]), *shape[1:])))
        starts.append(starts[-1] + shards[-1].shape[0])

    def read(rows: slice) -> np.ndarray:
        first, end, _ = rows.indices(shape[0])
        parts = zip(shards, itertools.pairwise(starts), strict=True)
        return np.concatenate([x[max(0, first - a) : end - a] for x, (a, b) in parts if max(a, first) < min(b, end)])

    return Assembled(shape, read)
