"""The mixture of experts, with its routing."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.batch import BatchRows
from jinfer.ops.collectives import all_reduce
from jinfer.ops.dispatch import op
from jinfer.ops.embed import embed
from jinfer.ops.matrix import ExpertWeights, RMSNorm, rms_norm


class Experts(struct.PyTreeNode):
    """The weights of the routed experts. Each expert is an MLP with SwiGLU."""

    gate: ExpertWeights
    up: ExpertWeights
    down: ExpertWeights
    used: int = struct.field(pytree_node=False)  # by each token

    @property
    def projections(self) -> tuple[ExpertWeights, ...]:
        return self.gate, self.up, self.down


def moe_output(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
) -> jax.Array:
    """Runs norm(x [T, D]) through the experts with the largest `router` logits [T, E], weighted by their softmax.

    It adds sigmoid(shared_logit [T, 1]) * shared [T, D]. With tensor parallelism, `shared` is a partial sum.
    """
    y = moe(x, norm, router, experts, shared, shared_logit, rows, adds_input=False)
    return all_reduce(y) if experts.down.weights.collective else y


def add_moe(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
) -> jax.Array:
    """Computes x + moe_output(x)."""
    if experts.down.weights.collective:
        return x + moe_output(x, norm, router, experts, shared, shared_logit, rows)
    return moe(x, norm, router, experts, shared, shared_logit, rows, adds_input=True)


@op
def moe(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
    adds_input: bool,
) -> jax.Array:
    """Computes either of the functions above on this device's shards."""
    count = router.shape[1]
    logits, chosen = jax.lax.top_k(router, experts.used)
    is_real = jnp.arange(len(x)) < rows.count
    picked = (chosen[..., None] == jnp.arange(count)) & is_real[:, None, None]  # [T, used, E]
    weights = jax.nn.softmax(logits)
    in_use = picked.any(axis=(0, 1))
    order = jnp.argsort(~in_use)
    inputs = rms_norm(x, norm)

    def add_expert(index: jax.Array, total: jax.Array) -> jax.Array:
        expert = order[index]

        def product(projection: ExpertWeights, x: jax.Array) -> jax.Array:
            first = expert * (projection.weights.shape[0] // count) + projection.first_row
            ids = first + jnp.arange(projection.rows)
            matrix = embed(projection.weights, ids, BatchRows(jnp.int32(projection.rows), rows.backend))
            return jnp.dot(x, matrix.T, precision="highest")

        out = product(experts.down, jax.nn.silu(product(experts.gate, inputs)) * product(experts.up, inputs))
        return total + jnp.where(picked[..., expert], weights, 0).sum(axis=1, keepdims=True) * out

    start = x if adds_input else jnp.zeros_like(x)
    return start + jax.lax.fori_loop(0, in_use.sum(), add_expert, jax.nn.sigmoid(shared_logit) * shared)
