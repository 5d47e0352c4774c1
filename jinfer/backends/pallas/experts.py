"""The experts as three grouped matmuls, on one row for each pair of a token and an expert."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.products import Decoding, Prefill, Products, tiled
from jinfer.ops.batch import BatchRows
from jinfer.ops.matrix import NO_NORM, ExpertWeights, RMSNorm
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.jobs import stack_jobs
from pallas_kernels.moe import combine, sort_by_expert


def add_experts(
    start: jax.Array,
    x: jax.Array,
    norm: RMSNorm,
    logits: jax.Array,
    chosen: jax.Array,
    stacks: Sequence[ExpertWeights],
    experts: int,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
) -> jax.Array:
    """start + the mixture on x. `logits` and `chosen` are [T, used]. `stacks` are the gate, up and down matrices."""
    backend, groups = rows.backend, sort_by_expert(chosen, experts, rows.decoding, rows.count)
    assert backend.target
    gate, up, down = (
        dataclasses.replace(tiled(s.weights), rows=s.rows, first=s.first_row, stride=s.weights.shape[0] // experts)
        for s in stacks
    )
    (count, most), used = rows.decoders(len(x)), chosen.shape[1]
    count, most = count * used, most * used
    pair = jnp.arange(most)
    decoding = Decoding(count, most, stack_jobs(chosen.ravel()[:most], pair, pair + (pair < count)), 1)
    prefill = None if rows.decoding is None else Prefill(groups.firsts, groups.ends, backend.target.expert_tokens)

    inputs = Products(x, norm, groups.tokens, decoding, prefill, backend)
    hidden = inputs.times(up, Epilogue(gate=inputs.times(gate, Epilogue())))
    in_place = jnp.where(groups.tokens < 0, -1, jnp.arange(chosen.size))
    outputs = Products(hidden, NO_NORM, in_place, decoding, prefill, backend).times(down, Epilogue())
    return combine(start, shared, shared_logit, outputs, groups.rows, logits, rows.count, backend.target)
