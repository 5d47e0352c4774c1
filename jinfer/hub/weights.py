"""A tensor of the GGUF file to be, and where a checkpoint keeps its values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jinfer.hub.checkpoint import Stored

EMBEDDING, HEAD = "token_embd.weight", "output.weight"

Shape = tuple[int, ...]
Rearrange = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Experts:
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
class Weight:
    """`source` is the name in the checkpoint, or the values.

    `rearrange` gets the whole tensor in its stored type and shape, and gives it in `shape`.
    """

    name: str
    source: str | Experts | np.ndarray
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
    count, rows, columns = weight.shape
    if source.stacked not in stored:
        parts = [take(source.single(expert), (rows, columns)) for expert in range(count)]
        return Assembled(weight.shape, lambda experts: np.stack([part[:] for part in parts[experts]]))
    if source.role == "down":
        return take(source.stacked, weight.shape)
    both, first = take(source.stacked, (count, 2 * rows, columns)), rows if source.role == "up" else 0
    return Assembled(weight.shape, lambda experts: both[experts][:, first : first + rows])
