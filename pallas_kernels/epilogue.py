"""What a matmul does with its sums."""

from dataclasses import dataclass
from typing import Any

import jax

from pallas_kernels.threads.arithmetic import sigmoid
from pallas_kernels.threads.memory import Ref, load_floats, store


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """(sum + bias [N]) * silu(gate [T, N]) + residual [T, N], with the parts that are there."""

    bias: Any = None
    gate: Any = None
    residual: Any = None

    def apply(self, sums: jax.Array, sigmoid: Any = jax.nn.sigmoid) -> jax.Array:
        sums = sums if self.bias is None else sums + self.bias
        sums = sums if self.gate is None else sums * (self.gate * sigmoid(self.gate))
        return sums if self.residual is None else sums + self.residual

    def finish(self, out: Ref, tokens: list[jax.Array], column: jax.Array, sums: list[jax.Array]) -> None:
        """Inside a kernel: stores some tokens' results in a column. All the loads come first, so that they overlap."""
        indices, results = [token * out.shape[1] + column for token in tokens], []
        for index, value in zip(indices, sums, strict=True):
            parts = (self.bias, column), (self.gate, index), (self.residual, index)
            own = Epilogue(*(None if part is None else load_floats(part, at)[0] for part, at in parts))
            results.append(own.apply(value, sigmoid))
        for index, result in zip(indices, results, strict=True):
            store(out, index, [result])
