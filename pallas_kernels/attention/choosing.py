"""The best of a row's scores. A block finds the lowest score that gets in, bit by bit, and then lists the winners."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention.indexing import SCORE_RUN
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import total
from pallas_kernels.threads.control import THREADS, WARP, WARPS, block, loop, own_warp, shuffle, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, store


@functools.partial(jax.jit, static_argnames=("most", "target"))
def choose_best(scores: jax.Array, counts: jax.Array, most: int, target: Target) -> jax.Array:
    """int32 [T, most]: the places of the best of each row's first `counts` scores, in ascending order.

    No score is negative, so their bits sort as integers. Among equals the earlier wins. A row with a count of 0 gets
    the first places.
    """
    rows, width = scores.shape

    def list_the_best(scores: Ref, counts: Ref, out: Ref, shared: Ref) -> None:
        row, me = block(), thread()
        (count,) = load(counts, row)
        share = split(count + SCORE_RUN * THREADS - 1, SCORE_RUN * THREADS)[0] * SCORE_RUN
        first, end = me * share, jnp.minimum((me + 1) * share, count)

        def tally(test: Any) -> tuple[jax.Array, jax.Array]:
            """How many scores pass, in the threads before this one and in all."""

            def add_run(start: jax.Array, found: jax.Array) -> jax.Array:
                run = load(scores, row * (width // SCORE_RUN) + split(start, SCORE_RUN)[0], 4 * SCORE_RUN)
                return found + total([(test(x) & (start + i < end)).astype(jnp.int32) for i, x in enumerate(run)])

            return _running_sum(loop(first, end, SCORE_RUN, add_run, np.int32(0)), shared)

        def try_bit(state: Any) -> Any:
            bit, bar, _ = state
            reaching = tally(lambda score: score >= bar | bit)[1]
            return bit >> 1, jnp.where(reaching >= most, bar | bit, bar), reaching

        @when(count > 0)
        def _() -> None:
            start = np.int32(1 << 30), np.int32(0), count
            _, bar, _ = jax.lax.while_loop(lambda state: (state[0] > 0) & (state[2] != most), try_bit, start)
            (higher, all_higher), (equal, _) = tally(lambda score: score > bar), tally(lambda score: score == bar)
            room = most - all_higher

            def add(place: jax.Array, state: Any) -> Any:
                (taken, equal), (score,) = state, load(scores, row * width + place)
                wins = (score > bar) | ((score == bar) & (equal < room))
                when(wins)(lambda: store(out, row * most + taken, [place]))
                return taken + wins.astype(jnp.int32), equal + (score == bar).astype(jnp.int32)

            loop(first, end, 1, add, (higher + jnp.minimum(equal, room), equal))

        when(count == 0)(
            lambda: loop(me, most, THREADS, lambda place, _: store(out, row * most + place, [place]), None)
        )

    out = jax.ShapeDtypeStruct((rows, most), jnp.int32)
    return launch(list_the_best, rows, [scores, counts], [out], target, shared=WARPS)[0]


def _running_sum(own: jax.Array, shared: Ref) -> tuple[jax.Array, jax.Array]:
    """The sum over the block's threads before this one, and that over all."""
    (warp, lane), running = own_warp(), own
    for level in range(WARP.bit_length() - 1):
        running += jnp.where(lane >= 1 << level, shuffle(running, (lane - (1 << level)) & (WARP - 1)), 0)
    when(lane == WARP - 1)(lambda: store(shared, warp, [running]))
    barrier()
    sums = load(shared, 0, 4 * WARPS)
    barrier()
    return total([jnp.where(i < warp, x, 0) for i, x in enumerate(sums)]) + running - own, total(sums)
