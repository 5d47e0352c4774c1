"""The LM head, which turns the last hidden state into logits."""

from dataclasses import dataclass

import jax
from flax import struct

from jinfer.models.tensors import TensorScope
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project
from jinfer.ops.matrix import Linear, RMSNorm
from jinfer.ops.op_spec import OpSpec


class LMHead(struct.PyTreeNode):
    norm: RMSNorm
    output: Linear

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """Computes the logits [T, V] of x [T, D]."""
        return project(x, self.norm, [self.output], rows)[0]


@dataclass(frozen=True)
class LMHeadSpec:
    """Describes what comes between the last layer and the output matrix: here, a norm."""

    def tensors(self, scope: TensorScope, output: Linear) -> LMHead:
        return LMHead(scope.norm("output_norm", scope.config.width), output)

    def ops(self) -> list[OpSpec]:
        return []
