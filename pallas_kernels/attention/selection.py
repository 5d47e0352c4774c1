"""The top k of each row's scores. A block finds the lowest score that gets in, bit by bit, and lists the winners."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.indexer import SCORE_RUN
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import ordered_sum
from pallas_kernels.threads.control import block_index, div_mod, loop, shuffle, thread_index, warp_in_block, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_int, store
from pallas_kernels.threads.opcodes import THREADS, WARP, WARPS


@functools.partial(jax.jit, static_argnames=("k", "target"))
def top_k(scores: jax.Array, counts: jax.Array, k: int, target: Target) -> jax.Array:
    """Returns the indices of the best k of each row's first `counts` scores, in ascending order, as int32 [T, k].

    No score is negative, so their bits sort as integers. Among equals the earlier wins. A row with a count of 0 gets
    the first k indices.
    """
    rows, width = scores.shape

    def list_the_best(scores: Ref, counts: Ref, out: Ref, shared: Ref) -> None:
        row = block_index()
        thread = thread_index()
        count = load_int(counts, row)
        share = div_mod(count + SCORE_RUN * THREADS - 1, SCORE_RUN * THREADS)[0] * SCORE_RUN
        first = thread * share
        end = jnp.minimum((thread + 1) * share, count)

        def count_passing(test: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
            """Counts the scores that pass a test: in the threads before this one, and in all."""

            def add_run(start: jax.Array, passed: jax.Array) -> jax.Array:
                run = load(scores, row * (width // SCORE_RUN) + div_mod(start, SCORE_RUN)[0], 4 * SCORE_RUN)
                passes = [(test(score) & (start + i < end)).astype(jnp.int32) for i, score in enumerate(run)]
                return passed + ordered_sum(passes)

            return _prefix_sum(loop(first, end, SCORE_RUN, add_run, np.int32(0)), shared)

        def is_searching(state: Any) -> jax.Array:
            bit, _, reaching = state
            return (bit > 0) & (reaching != k)

        def try_bit(state: Any) -> Any:
            bit, threshold, _ = state
            _, reaching = count_passing(lambda score: score >= threshold | bit)
            return bit >> 1, jnp.where(reaching >= k, threshold | bit, threshold), reaching

        @when(count > 0)
        def _() -> None:
            _, threshold, _ = jax.lax.while_loop(is_searching, try_bit, (np.int32(1 << 30), np.int32(0), count))
            higher_before, all_higher = count_passing(lambda score: score > threshold)
            equal_before, _ = count_passing(lambda score: score == threshold)
            room_for_equals = k - all_higher

            def list_if_it_wins(index: jax.Array, state: Any) -> Any:
                taken, equals = state
                score = load_int(scores, row * width + index)
                wins = (score > threshold) | ((score == threshold) & (equals < room_for_equals))
                when(wins)(lambda: store(out, row * k + taken, [index]))
                return taken + wins.astype(jnp.int32), equals + (score == threshold).astype(jnp.int32)

            taken_before = higher_before + jnp.minimum(equal_before, room_for_equals)
            loop(first, end, 1, list_if_it_wins, (taken_before, equal_before))

        @when(count == 0)
        def _() -> None:
            loop(thread, k, THREADS, lambda index, _: store(out, row * k + index, [index]))

    out = jax.ShapeDtypeStruct((rows, k), jnp.int32)
    return launch(list_the_best, rows, [scores, counts], [out], target, shared=WARPS)[0]


def _prefix_sum(value: jax.Array, shared: Ref) -> tuple[jax.Array, jax.Array]:
    """Returns the sum over the block's threads before this one, and the sum over all of them."""
    warp, lane = warp_in_block()
    running = value
    for level in range(WARP.bit_length() - 1):
        distance = 1 << level
        running += jnp.where(lane >= distance, shuffle(running, (lane - distance) & (WARP - 1)), 0)
    when(lane == WARP - 1)(lambda: store(shared, warp, [running]))
    barrier()
    warp_sums = load(shared, 0, 4 * WARPS)
    barrier()
    earlier_warps = ordered_sum([jnp.where(i < warp, sum, 0) for i, sum in enumerate(warp_sums)])
    return earlier_warps + running - value, ordered_sum(warp_sums)
