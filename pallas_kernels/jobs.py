"""Work lists. The grid of a kernel is fixed, so each thread block looks up its job, and leaves if that is empty.

A job is four int32: a group (such as an expert or a sequence), its first row, its end row, and a 0 as padding.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.threads.control import block_index, div_mod
from pallas_kernels.threads.memory import Ref, load


def make_jobs(firsts: Any, ends: Any, size: int, most: int) -> jax.Array:
    """Cuts the rows of each group into jobs of up to `size` rows, as int32 [most, 4]."""
    firsts = jnp.atleast_1d(firsts)
    ends = jnp.atleast_1d(ends)
    index = jnp.arange(most)
    counts = (jnp.maximum(ends - firsts, 0) + size - 1) // size
    jobs_so_far = jnp.cumsum(counts)
    group = jnp.minimum((jobs_so_far <= index[:, None]).sum(axis=1), len(counts) - 1)
    first = firsts[group] + (index - (jobs_so_far - counts)[group]) * size
    return stack_jobs(group, first, jnp.minimum(first + size, ends[group]))


def stack_jobs(group: jax.Array, first: jax.Array, end: jax.Array) -> jax.Array:
    return jnp.stack([group, first, end, jnp.zeros_like(end)], axis=1).astype(jnp.int32)


def count_jobs(jobs: jax.Array) -> jax.Array:
    """Counts the jobs that are not empty. They come first."""
    _, firsts, ends, _ = jobs.T
    return (firsts < ends).sum()


def load_job(jobs: Ref, index: jax.Array) -> list[jax.Array]:
    """Loads a job's group, first row and end row."""
    return load(jobs, index, 16)[:3]


def block_job(jobs: Ref) -> list[jax.Array]:
    """Returns which part of its job the thread block does, and then the job.

    Neighbouring blocks have the same part of different jobs, so they share weights in the cache.
    """
    part, index = div_mod(block_index(), jobs.shape[0])
    return [part, *load_job(jobs, index)]
