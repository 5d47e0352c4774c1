"""Work lists. The grid of a kernel is fixed, so its blocks look up what they do, and leave if it is nothing."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.threads.control import block, split
from pallas_kernels.threads.memory import Ref, load


def cut(firsts: Any, ends: Any, size: int, most: int) -> jax.Array:
    """Cuts the rows of each group into runs of up to `size`, as int32 [most, 4]: group, first row, end row, 0."""
    firsts, ends, index = jnp.atleast_1d(firsts), jnp.atleast_1d(ends), jnp.arange(most)
    counts = (jnp.maximum(ends - firsts, 0) + size - 1) // size
    after = jnp.cumsum(counts)
    group = jnp.minimum((after <= index[:, None]).sum(axis=1), len(counts) - 1)
    first = firsts[group] + (index - (after - counts)[group]) * size
    return jobs_of(group, first, jnp.minimum(first + size, ends[group]))


def jobs_of(group: jax.Array, first: jax.Array, end: jax.Array) -> jax.Array:
    return jnp.stack([group, first, end, jnp.zeros_like(end)], axis=1).astype(jnp.int32)


def own_job(jobs: Ref) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The block's part of its job, and the job. Neighbours have the same part, so they share weights in the cache."""
    part, index = split(block(), jobs.shape[0])
    group, first, end, _ = load(jobs, index, 16)
    return part, group, first, end
