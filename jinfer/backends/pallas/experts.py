"""The experts as three grouped matmuls, on one row for each pair of a token and an expert."""

import dataclasses

import jax
import jax.numpy as jnp

from jinfer.backends.pallas.matmul import DecodeRows, Matmuls, PrefillRows, as_tiled
from jinfer.ops.batch import BatchRows
from jinfer.ops.matrix import NO_NORM, ExpertWeights, RMSNorm
from jinfer.ops.moe import Experts
from pallas_kernels.jobs import stack_jobs
from pallas_kernels.moe import combine, sort_by_expert
from pallas_kernels.projections import Projection
from pallas_kernels.tiling import Tiled


def run_experts(
    x: jax.Array,
    norm: RMSNorm,
    router: jax.Array,
    experts: Experts,
    shared: jax.Array,
    shared_logit: jax.Array,
    rows: BatchRows,
    adds_input: bool,
) -> jax.Array:
    """Computes the op `moe`."""
    backend = rows.backend
    expert_count = router.shape[1]
    logits, chosen = jax.lax.top_k(router, experts.used)
    groups = sort_by_expert(chosen, expert_count, rows.decoding, rows.count)
    gate, up, down = (Projection(_stacked(each, expert_count)) for each in experts.projections)

    count, most = rows.repeated(experts.used).decoding_rows(chosen.size)
    pair = jnp.arange(most)
    ends = jnp.where(pair < count, pair + 1, pair)  # a job for each pair, which is empty for padding
    decode = DecodeRows(count, most, stack_jobs(chosen.ravel()[:most], pair, ends), tokens=1)
    prefill = None if rows.decoding is None else PrefillRows(groups.firsts, groups.ends, backend.target.expert_tokens)

    hidden = Matmuls(x, norm, groups.tokens, decode, prefill, backend).multiply_gated(gate, up)
    in_place = jnp.where(groups.tokens < 0, -1, jnp.arange(chosen.size))
    (outputs,) = Matmuls(hidden, NO_NORM, in_place, decode, prefill, backend).multiply([down])
    start = x if adds_input else jnp.zeros_like(x)
    return combine(start, shared, shared_logit, outputs, groups.rows, logits, rows.count, backend.target)


def _stacked(projection: ExpertWeights, expert_count: int) -> Tiled:
    stride = projection.weights.shape[0] // expert_count
    return dataclasses.replace(
        as_tiled(projection.weights), rows=projection.rows, first=projection.first_row, stride=stride
    )
