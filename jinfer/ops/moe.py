"""Routing and the mixture of experts."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.backends.pallas.catalogue import EXPERTS
from jinfer.ops import collectives
from jinfer.ops.batch import BatchRows
from jinfer.ops.embed import embed
from jinfer.ops.matrix import ExpertWeights, RMSNorm, normalise


class Experts(struct.PyTreeNode):
    gate: ExpertWeights
    up: ExpertWeights
    down: ExpertWeights
    used: int = struct.field(pytree_node=False)


def mixture(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
) -> jax.Array:
    """sigmoid(shared_logit [T, 1]) * shared [T, D] + the outputs, on norm(x [T, D]), of the experts with the largest
    `router` [T, E] logits, weighted by the softmax of those.

    In a tensor split, `shared` is this device's part of a sum.
    """
    y = _mixture(x, norm, router, experts, shared, shared_logit, rows, adds_input=False)
    return collectives.total(y) if experts.down.weights.collective else y


def add_mixture(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
) -> jax.Array:
    """x + mixture(x)"""
    inputs = x, norm, router, experts, shared, shared_logit, rows
    return x + mixture(*inputs) if experts.down.weights.collective else _mixture(*inputs, adds_input=True)


def _mixture(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
    adds_input: bool,
) -> jax.Array:
    count, stacks = router.shape[1], (experts.gate, experts.up, experts.down)
    if rows.backend.has_kernels(*(stack.weights.format for stack in stacks)):
        return rows.backend.kernel("experts")(
            [rows.count, x, norm.weight, router, shared, shared_logit, *(stack.weights.data for stack in stacks)],
            [jax.ShapeDtypeStruct(x.shape, jnp.float32)],
            integers=[
                count,
                experts.used,
                *(number for stack in stacks for number in _layout(stack, count)),
                adds_input,
            ],
            reals=[norm.epsilon],
        )[0]

    (logits, chosen), start = jax.lax.top_k(router, experts.used), x if adds_input else jnp.zeros_like(x)
    if rows.backend.runs(EXPERTS) and all(stack.weights.tiled for stack in stacks):
        from jinfer.backends.pallas.experts import add_experts

        return add_experts(start, x, norm, logits, chosen, stacks, count, shared, shared_logit, rows)

    picked = (chosen[..., None] == jnp.arange(count)) & (jnp.arange(len(x)) < rows.count)[:, None, None]  # [T, U, E]
    weights, in_use, inputs = jax.nn.softmax(logits), picked.any(axis=(0, 1)), normalise(x, norm)
    order = jnp.argsort(~in_use)

    def add_expert(index: jax.Array, total: jax.Array) -> jax.Array:
        def product(stack: ExpertWeights, x: jax.Array) -> jax.Array:
            ids = order[index] * (stack.weights.shape[0] // count) + stack.first_row + jnp.arange(stack.rows)
            matrix = embed(stack.weights, ids, BatchRows(jnp.int32(stack.rows), rows.backend))
            return jnp.dot(x, matrix.T, precision="highest")

        out = product(experts.down, jax.nn.silu(product(experts.gate, inputs)) * product(experts.up, inputs))
        return total + jnp.where(picked[..., order[index]], weights, 0).sum(axis=1, keepdims=True) * out

    return start + jax.lax.fori_loop(0, in_use.sum(), add_expert, jax.nn.sigmoid(shared_logit) * shared)


def _layout(stack: ExpertWeights, experts: int) -> tuple[int, ...]:
    offset, format, all_rows, columns = stack.weights.layout()
    return offset, format, stack.rows, columns, stack.first_row, all_rows // experts
