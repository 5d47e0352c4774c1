"""A feed-forward block of routed experts beside one shared expert."""

from typing import Any

import jax
from flax import struct

from jinfer.models.config import ExpertSizes
from jinfer.models.layers.dense import MLP, load_feed_forward
from jinfer.models.loader import WeightLoader
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project, project_gated
from jinfer.ops.matrix import NO_NORM, ExpertWeights, Linear
from jinfer.ops.moe import Experts, add_mixture, mixture


class MoE(struct.PyTreeNode):
    routers: list[Linear]  # for the experts, and for the shared one
    experts: Experts
    shared: MLP

    def __call__(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """x [T, D] -> x + sum over the chosen e of p_e expert_e(x) + sigmoid(s) shared(x)"""
        return add_mixture(*self._inputs(x, rows))

    def mix(self, x: jax.Array, rows: BatchRows) -> jax.Array:
        """The same without the first term."""
        return mixture(*self._inputs(x, rows))

    def _inputs(self, x: jax.Array, rows: BatchRows) -> tuple[Any, ...]:
        w = self.shared
        logits, shared_logit = project(x, w.norm, self.routers, rows)
        (shared,) = project(project_gated(x, w.norm, w.gate, w.up, rows), NO_NORM, [w.down], rows)
        return x, w.norm, logits, self.experts, shared, shared_logit, rows


def load_mixture(source: WeightLoader, prefix: str, norm: str | None, sizes: ExpertSizes) -> MoE:
    width, count, inner = source.config.width, sizes.count, sizes.width
    if f"{prefix}.ffn_gate_up_exps.weight" in source:
        both = source.matrix(f"{prefix}.ffn_gate_up_exps.weight", count, 2 * inner, width)
        rows = both.shape[0] // (2 * count)
        gate, up = ExpertWeights(both, rows), ExpertWeights(both, rows, first_row=rows)
    else:
        matrices = (source.matrix(f"{prefix}.ffn_{x}_exps.weight", count, inner, width) for x in ("gate", "up"))
        gate, up = (ExpertWeights(matrix, matrix.shape[0] // count) for matrix in matrices)
    down = ExpertWeights(source.matrix(f"{prefix}.ffn_down_exps.weight", count, width, inner), width)
    return MoE(
        routers=[
            source.dense(f"{prefix}.ffn_gate_inp", count, width),
            Linear(source.matrix(f"{prefix}.ffn_gate_inp_shexp.weight", width)),
        ],
        experts=Experts(gate, up, down, sizes.used),
        shared=load_feed_forward(source, prefix, norm, suffix="_shexp"),
    )
