"""The epilogue of a matmul: the bias, the gate and the residual, and then the store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.threads.arithmetic import ordered_sum, sigmoid
from pallas_kernels.threads.control import div_mod, loop, thread_index, when
from pallas_kernels.threads.memory import Ref, load_float, load_floats, store
from pallas_kernels.threads.opcodes import THREADS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """Computes (sum + bias [N]) * silu(gate [T, N]) + residual [T, N], with the parts that are there."""

    bias: Any = None
    gate: Any = None
    residual: Any = None

    def finish_slices(self, out: Ref, sums: Ref, slices: int, tokens: Any, first_column: Any, height: int) -> None:
        """Finishes a block's tile from `sums` [token, height, slices] in shared memory, adding slices in order."""
        first, end = tokens

        def finish_one(index: jax.Array, _: None) -> None:
            token, column_in_tile = div_mod(index, height)
            value = ordered_sum(load_floats(sums, index, slices))
            column = first_column + column_in_tile
            when(column < out.shape[1])(lambda: self._finish(out, [first + token], column, [value]))

        loop(thread_index(), (end - first) * height, THREADS, finish_one)

    def finish_tile(
        self, out: Ref, read: Callable[..., jax.Array], tokens: Any, first_column: Any, height: int
    ) -> None:
        """Finishes a block's tile, whose sums `read(token, column)` gives, both counted within the tile."""
        first, end = tokens

        def finish_eight(index: jax.Array, _: None) -> None:
            octet, column_in_tile = div_mod(index, height)
            # Past the last token, that one is stored again.
            eight = [jnp.minimum(8 * octet + i, end - first - 1) for i in range(8)]
            values = [read(token, column_in_tile) for token in eight]
            column = first_column + column_in_tile
            when(column < out.shape[1])(lambda: self._finish(out, [first + token for token in eight], column, values))

        loop(thread_index(), ((end - first + 7) >> 3) * height, THREADS, finish_eight)

    def _finish(self, out: Ref, tokens: list[jax.Array], column: jax.Array, sums: list[jax.Array]) -> None:
        """Stores some tokens' results in a column. All the loads come before the stores, so that they overlap."""
        indices = [token * out.shape[1] + column for token in tokens]
        results = [self._result(value, column, index) for index, value in zip(indices, sums, strict=True)]
        for index, result in zip(indices, results, strict=True):
            store(out, index, [result])

    def _result(self, value: jax.Array, column: jax.Array, index: jax.Array) -> jax.Array:
        bias = None if self.bias is None else load_float(self.bias, column)
        gate = None if self.gate is None else load_float(self.gate, index)
        residual = None if self.residual is None else load_float(self.residual, index)
        if bias is not None:
            value = value + bias
        if gate is not None:
            value = value * (gate * sigmoid(gate))
        if residual is not None:
            value = value + residual
        return value
