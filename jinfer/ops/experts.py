"""Routing and the mixture of experts."""

import jax
import jax.numpy as jnp
from flax import struct

from jinfer.ops.batch import Rows
from jinfer.ops.matrix import Matrix, Norm, normalise
from jinfer.weights.decode import dequantize


class Stack(struct.PyTreeNode):
    """One matrix for each expert: `weights` is cut evenly among them, and each has `rows` rows from `first_row` on."""

    weights: Matrix
    rows: int = struct.field(pytree_node=False)
    first_row: int = struct.field(pytree_node=False, default=0)


class Experts(struct.PyTreeNode):
    gate: Stack
    up: Stack
    down: Stack
    used: int = struct.field(pytree_node=False)


def add_mixture(
    x: jax.Array,
    norm: Norm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: Rows,
) -> jax.Array:
    """x [T, D] + sigmoid(shared_logit [T, 1]) * shared [T, D] + the outputs, on norm(x), of the experts with the
    largest `router` [T, E] logits, weighted by the softmax of those."""
    count, stacks = router.shape[1], (experts.gate, experts.up, experts.down)
    if rows.backend.has_kernels(*(stack.weights.format for stack in stacks)):
        return rows.backend.kernel("experts")(
            [rows.count, x, norm.weight, router, shared, shared_logit, *(stack.weights.data for stack in stacks)],
            [jax.ShapeDtypeStruct(x.shape, jnp.float32)],
            integers=[count, experts.used, *(number for stack in stacks for number in _layout(stack, count))],
            reals=[norm.epsilon],
        )[0]

    logits, chosen = jax.lax.top_k(router, experts.used)
    picked = (chosen[..., None] == jnp.arange(count)) & (jnp.arange(len(x)) < rows.count)[:, None, None]  # [T, U, E]
    weights, in_use, inputs = jax.nn.softmax(logits), picked.any(axis=(0, 1)), normalise(x, norm)
    order, blocks = jnp.argsort(~in_use), [stack.weights.blocks() for stack in stacks]

    def add_expert(index: jax.Array, total: jax.Array) -> jax.Array:
        def product(which: int, x: jax.Array) -> jax.Array:
            stack = stacks[which]
            start = order[index] * (len(blocks[which]) // count) + stack.first_row
            matrix = dequantize(stack.weights.format, jax.lax.dynamic_slice_in_dim(blocks[which], start, stack.rows))
            return jnp.dot(x, matrix.T, precision="highest")

        out = product(2, jax.nn.silu(product(0, inputs)) * product(1, inputs))
        return total + jnp.where(picked[..., order[index]], weights, 0).sum(axis=1, keepdims=True) * out

    return x + jax.lax.fori_loop(0, in_use.sum(), add_expert, jax.nn.sigmoid(shared_logit) * shared)


def _layout(stack: Stack, experts: int) -> tuple[int, ...]:
    offset, format, all_rows, columns = stack.weights.layout()
    return offset, format, stack.rows, columns, stack.first_row, all_rows // experts
