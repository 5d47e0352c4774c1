"""Dot products within each stream of a hyper-connected residual.

XLA's own would change their order of sums with the number of rows.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, ordered_sum
from pallas_kernels.threads.control import block_index, div_mod, loop, thread_index, warp_in_block, warp_reduce, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load_floats, store
from pallas_kernels.threads.opcodes import THREADS, WARPS


@functools.partial(jax.jit, static_argnames=("streams", "target"))
def dot_in_streams(a: jax.Array, b: jax.Array, streams: int, target: Target) -> jax.Array:
    """Multiplies a [T, M * D] by b [T or 1, K, M * D] within each of M streams, and returns [T, K, M]."""
    rows, width = a.shape
    b_rows, vectors, _ = b.shape
    piece_size = math.gcd(width // streams, 4)
    pieces = width // streams // piece_size

    def sum_products(a: Ref, b: Ref, out: Ref, shared: Ref) -> None:
        """A thread block computes one sum."""
        index, stream = div_mod(block_index(), streams)
        warp, lane = warp_in_block()
        row, vector = div_mod(index, vectors)
        b_vector = index if b_rows > 1 else vector
        a_start = (row * streams + stream) * pieces
        b_start = (b_vector * streams + stream) * pieces

        def add(piece: jax.Array, sum: jax.Array) -> jax.Array:
            return dot(load_floats(a, a_start + piece, piece_size), load_floats(b, b_start + piece, piece_size), sum)

        warp_sum = warp_reduce(operator.add, loop(thread_index(), pieces, THREADS, add, np.float32(0)))
        when(lane == 0)(lambda: store(shared, warp, [warp_sum]))
        barrier()
        when(thread_index() == 0)(lambda: store(out, block_index(), [ordered_sum(load_floats(shared, 0, WARPS))]))

    out = jax.ShapeDtypeStruct((rows, vectors, streams), jnp.float32)
    return launch(sum_products, out.size, [a, b], [out], target, shared=WARPS)[0]
