"""Describes the tensors that a conversion writes, and finds their values in a checkpoint."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jinfer.hub.checkpoint import StoredTensor

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

Shape = tuple[int, ...]
Rearrange = Callable[[np.ndarray], np.ndarray]
Take = Callable[[str, Shape], StoredTensor]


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
    """A table whose rows a checkpoint may split into `module`.shard_0, shard_1 and so on."""

    module: str

    def __repr__(self) -> str:
        return repr(f"{self.module}.shard_*")


@dataclass(frozen=True)
class Weight:
    """A tensor of the GGUF file, by its name there.

    `source` is its name in the checkpoint, or the names of matrices that stand side by side, or its values.
    `rearrange` gets the whole tensor in its stored type and shape, and returns it in `shape`.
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


Values = StoredTensor | Assembled | np.ndarray


def locate(weight: Weight, stored: dict[str, StoredTensor], take: Take) -> Values:
    """Finds the values of `weight`. `take` returns a stored tensor that must be there, in the given shape."""
    source = weight.source
    if isinstance(source, str):
        return take(source, weight.stored_shape or weight.shape)
    if isinstance(source, np.ndarray):
        return source
    if isinstance(source, tuple):
        sides = [take(name, (weight.shape[0], weight.shape[1] // len(source))) for name in source]
        return Assembled(weight.shape, lambda rows: np.hstack([side[rows] for side in sides]))
    if isinstance(source, Shards):
        return _join_shards(source.module, weight.shape, stored, take)
    return _stack_experts(source, weight.shape, stored, take)


def _stack_experts(source: ExpertTensors, shape: Shape, stored: dict[str, StoredTensor], take: Take) -> Values:
    count, rows, columns = shape
    if source.stacked not in stored:
        parts = [take(source.single(expert), (rows, columns)) for expert in range(count)]
        return Assembled(shape, lambda experts: np.stack([part[:] for part in parts[experts]]))
    if source.role == "down":
        return take(source.stacked, shape)
    gate_up = take(source.stacked, (count, 2 * rows, columns))
    first = rows if source.role == "up" else 0
    return Assembled(shape, lambda experts: gate_up[experts][:, first : first + rows])


def _join_shards(module: str, shape: Shape, stored: dict[str, StoredTensor], take: Take) -> Values:
    if f"{module}.weight" in stored:
        return take(f"{module}.weight", shape)
    shards: list[StoredTensor] = []
    starts = [0]
    while starts[-1] < shape[0]:
        name = f"{module}.shard_{len(shards)}.weight"
        length = shape[0] - starts[-1]
        if name in stored and stored[name].shape:
            length = min(length, stored[name].shape[0])
        shards.append(take(name, (length, *shape[1:])))
        starts.append(starts[-1] + shards[-1].shape[0])

    def read(rows: slice) -> np.ndarray:
        first, end, _ = rows.indices(shape[0])
        parts = []
        for shard, (shard_start, shard_end) in zip(shards, itertools.pairwise(starts), strict=True):
            if max(shard_start, first) < min(shard_end, end):
                parts.append(shard[max(0, first - shard_start) : end - shard_start])
        return np.concatenate(parts)

    return Assembled(shape, read)
