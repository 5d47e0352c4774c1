"""What the experts need beside the matmuls, which take a stack of matrices and jobs that name one."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, fma, sigmoid, total
from pallas_kernels.threads.control import THREADS, block, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, load_floats, store


class Groups(NamedTuple):
    """Pairs of a token and an expert, one to a row: those of decoding tokens as they come, the rest by expert."""

    tokens: jax.Array  # [T * used]: each row's token, or -1
    rows: jax.Array  # [T, used]: each pair's row
    firsts: jax.Array | None  # [experts]
    ends: jax.Array | None  # [experts]


def group(chosen: jax.Array, experts: int, decoding: Any, count: Any) -> Groups:
    """chosen [T, used]. The first `decoding` tokens decode, or all if that is None. From `count` on is padding."""
    token, used = jnp.arange(len(chosen))[:, None], chosen.shape[1]
    if decoding is None:
        order = jnp.arange(chosen.size)
        return Groups(jnp.where(order < count * used, order // used, -1), order.reshape(chosen.shape), None, None)
    keys = jnp.where(token < decoding, -1, jnp.where(token < count, chosen, experts)).ravel()
    order, bounds = jnp.argsort(keys, stable=True), (keys < jnp.arange(experts + 1)[:, None]).sum(axis=1)
    rows = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    return Groups(
        jnp.where(order < count * used, order // used, -1), rows.reshape(chosen.shape), bounds[:-1], bounds[1:]
    )


@functools.partial(jax.jit, static_argnames="target")
def combine(
    x: jax.Array,
    shared: jax.Array,
    shared_logit: jax.Array,
    outputs: jax.Array,
    rows: jax.Array,
    logits: jax.Array,
    count: jax.Array,
    target: Target,
) -> jax.Array:
    """x + sigmoid(shared_logit) * shared + softmax(logits [T, used]) @ outputs[rows], whose largest logit is first."""
    (length, width), used = x.shape, rows.shape[1]
    parts = -(-width // THREADS)

    def combine_experts(
        x: Ref, shared: Ref, shared_logit: Ref, outputs: Ref, rows: Ref, logits: Ref, count: Ref, out: Ref
    ) -> None:
        token, part = split(block(), parts)
        column = part * THREADS + thread()

        @when((token < load(count, 0)[0]) & (column < width))
        def _() -> None:
            own = [load_floats(logits, token * used, skip=rank)[0] for rank in range(used)]
            weights, index = [jnp.exp(logit - own[0]) for logit in own], token * width + column
            found = [load_floats(outputs, load(rows, token * used, skip=i)[0] * width + column)[0] for i in range(used)]
            start = fma(
                sigmoid(load_floats(shared_logit, token)[0]), *load_floats(shared, index), *load_floats(x, index)
            )
            store(out, index, [start + dot(weights, found) / total(weights)])

    inputs = [x, shared, shared_logit, outputs, rows, logits, jnp.reshape(count, 1)]
    return launch(combine_experts, length * parts, inputs, [jax.ShapeDtypeStruct(x.shape, np.float32)], target)[0]
