"""Sorts the tokens of a mixture of experts by expert, and combines the experts' outputs.

The matmuls in between take a stack of matrices, and jobs that each name one of them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import dot, fma, ordered_sum, sigmoid
from pallas_kernels.threads.control import block_index, div_mod, thread_index, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load_float, load_int, store
from pallas_kernels.threads.opcodes import THREADS


class SortedTokens(NamedTuple):
    """Pairs of a token and an expert, one to a row: those of decoding tokens as they come, the rest by expert."""

    tokens: jax.Array  # [T * used]: each row's token, or -1
    rows: jax.Array  # [T, used]: each pair's row
    firsts: jax.Array | None  # [experts]
    ends: jax.Array | None  # [experts]


def sort_by_expert(chosen: jax.Array, experts: int, decoding: Any, count: Any) -> SortedTokens:
    """Sorts the choices [T, used]. The first `decoding` tokens decode, or all if that is None.

    The tokens from `count` on are padding.
    """
    used = chosen.shape[1]
    if decoding is None:
        order = jnp.arange(chosen.size)
        tokens = jnp.where(order < count * used, order // used, -1)
        return SortedTokens(tokens, order.reshape(chosen.shape), None, None)
    token = jnp.arange(len(chosen))[:, None]
    keys = jnp.where(token < decoding, -1, jnp.where(token < count, chosen, experts)).ravel()
    order = jnp.argsort(keys, stable=True)
    bounds = (keys < jnp.arange(experts + 1)[:, None]).sum(axis=1)
    rows = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    tokens = jnp.where(order < count * used, order // used, -1)
    return SortedTokens(tokens, rows.reshape(chosen.shape), bounds[:-1], bounds[1:])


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
    """Computes x + sigmoid(shared_logit) * shared + softmax(logits [T, used]) @ outputs[rows].

    Each token's largest logit comes first.
    """
    length, width = x.shape
    used = rows.shape[1]
    parts = ceil_div(width, THREADS)

    def combine_experts(
        x: Ref, shared: Ref, shared_logit: Ref, outputs: Ref, rows: Ref, logits: Ref, count: Ref, out: Ref
    ) -> None:
        token, part = div_mod(block_index(), parts)
        column = part * THREADS + thread_index()

        @when((token < load_int(count, 0)) & (column < width))
        def _() -> None:
            scores = [load_float(logits, token * used, skip=rank) for rank in range(used)]
            weights = [jnp.exp(score - scores[0]) for score in scores]
            index = token * width + column
            values = [load_float(outputs, load_int(rows, token * used, rank) * width + column) for rank in range(used)]
            shared_weight = sigmoid(load_float(shared_logit, token))
            start = fma(shared_weight, load_float(shared, index), load_float(x, index))
            store(out, index, [start + dot(weights, values) / ordered_sum(weights)])

    inputs = [x, shared, shared_logit, outputs, rows, logits, jnp.reshape(count, 1)]
    return launch(combine_experts, length * parts, inputs, [jax.ShapeDtypeStruct(x.shape, np.float32)], target)[0]
