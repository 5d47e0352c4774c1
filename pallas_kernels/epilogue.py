"""The epilogue of a matmul: the bias, the gate and the residual, and then the store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.threads.arithmetic import sigmoid
from pallas_kernels.threads.control import div_mod, loop, thread_index, when
from pallas_kernels.threads.memory import Ref, load_float, store
from pallas_kernels.threads.opcodes import THREADS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """Computes (sum + bias [N]) * silu(gate [T, N]) + residual [T, N], with the parts that are there."""

    bias: Any = None
    gate: Any = None
    residual: Any = None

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
            when(column < out.shape[1])(lambda: self.finish(out, [first + token for token in eight], column, values))

        loop(thread_index(), ((end - first + 7) >> 3) * height, THREADS, finish_eight)

    def finish(self, out: Ref, tokens: list[jax.Array], column: jax.Array, sums: list[jax.Array]) -> None:
        """Stores some tokens' results in a column. All the loads come before the stores, so that they overlap."""
        indices = [token * out.shape[1] + column for token in tokens]
        results = [self._result(value, column, index) for index, value in zip(indices, sums, strict=True)]
        for index, result in zip(indices, results, strict=True):
            store(out, index, [result])

    def add_bias(self, value: jax.Array, column: jax.Array) -> jax.Array:
        return value if self.bias is None else value + load_float(self.bias, column)

    def _result(self, value: jax.Array, column: jax.Array, index: jax.Array) -> jax.Array:
        gate = None if self.gate is None else load_float(self.gate, index)
        residual = None if self.residual is None else load_float(self.residual, index)
        value = self.add_bias(value, column)
        if gate is not None:
            value = gated(value, gate)
        if residual is not None:
            value = value + residual
        return value


def gated(value: jax.Array, gate: jax.Array) -> jax.Array:
    """Computes value * silu(gate)."""
    return value * (gate * sigmoid(gate))
