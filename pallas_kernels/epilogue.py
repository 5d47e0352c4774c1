"""What a matmul does with its sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.threads.arithmetic import sigmoid, total
from pallas_kernels.threads.control import THREADS, loop, split, thread, when
from pallas_kernels.threads.memory import Ref, load_floats, store


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """(sum + bias [N]) * silu(gate [T, N]) + residual [T, N], with the parts that are there."""

    bias: Any = None
    gate: Any = None
    residual: Any = None

    def apply(self, sums: jax.Array) -> jax.Array:
        sums = sums if self.bias is None else sums + self.bias
        sums = sums if self.gate is None else sums * (self.gate * sigmoid(self.gate))
        return sums if self.residual is None else sums + self.residual

    def finish(self, out: Ref, tokens: list[jax.Array], column: jax.Array, sums: list[jax.Array]) -> None:
        """Inside a kernel: stores some tokens' results in a column. All the loads come first, so that they overlap."""
        indices, results = [token * out.shape[1] + column for token in tokens], []
        for index, value in zip(indices, sums, strict=True):
            parts = (self.bias, column), (self.gate, index), (self.residual, index)
            own = Epilogue(*(None if part is None else load_floats(part, at)[0] for part, at in parts))
            results.append(own.apply(value))
        for index, result in zip(indices, results, strict=True):
            store(out, index, [result])

    def finish_slices(self, out: Ref, sums: Ref, slices: int, tokens: Any, first_column: Any, height: int) -> None:
        """Finishes a block's tile from `sums` [token, height, slices] in shared memory, adding slices in order."""
        first, end = tokens

        def finish_one(index: jax.Array, _: None) -> None:
            token, place = split(index, height)
            value = total(load_floats(sums, index, slices))
            column = first_column + place
            when(column < out.shape[1])(lambda: self.finish(out, [first + token], column, [value]))

        loop(thread(), (end - first) * height, THREADS, finish_one, None)

    def finish_tile(
        self, out: Ref, read: Callable[..., jax.Array], tokens: Any, first_column: Any, height: int
    ) -> None:
        """Finishes a block's tile, whose sums `read(token, column)` gives, both counted within the tile."""
        first, end = tokens

        def finish_eight(index: jax.Array, _: None) -> None:
            """Past the last token, that one is stored again."""
            eight, place = split(index, height)
            own = [jnp.minimum(8 * eight + i, end - first - 1) for i in range(8)]
            values = [read(token, place) for token in own]
            column = first_column + place
            when(column < out.shape[1])(lambda: self.finish(out, [first + token for token in own], column, values))

        loop(thread(), ((end - first + 7) >> 3) * height, THREADS, finish_eight, None)
