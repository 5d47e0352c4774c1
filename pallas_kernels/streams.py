"""Dot products within each of a residual's parallel streams. XLA's would change their order with the number of rows."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import dot, total
from pallas_kernels.threads.control import THREADS, WARPS, across, block, loop, own_warp, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load_floats, store


@functools.partial(jax.jit, static_argnames=("streams", "target"))
def dot_in_streams(a: jax.Array, b: jax.Array, streams: int, target: Target) -> jax.Array:
    """a [T, M * D], b [T or 1, K, M * D] -> [T, K, M]. A block has one sum."""
    (rows, width), (own, others, _) = a.shape, b.shape
    step = math.gcd(width // streams, 4)
    pieces = width // streams // step

    def sum_products(a: Ref, b: Ref, out: Ref, shared: Ref) -> None:
        (index, stream), (warp, lane) = split(block(), streams), own_warp()
        row, other = split(index, others)
        starts = [(first * streams + stream) * pieces for first in (row, index if own > 1 else other)]

        def add(piece: jax.Array, sum: jax.Array) -> jax.Array:
            return dot(load_floats(a, starts[0] + piece, step), load_floats(b, starts[1] + piece, step), sum)

        sum = across(operator.add, loop(thread(), pieces, THREADS, add, np.float32(0)))
        when(lane == 0)(lambda: store(shared, warp, [sum]))
        barrier()
        when(thread() == 0)(lambda: store(out, block(), [total(load_floats(shared, 0, WARPS))]))

    out = jax.ShapeDtypeStruct((rows, others, streams), jnp.float32)
    return launch(sum_products, out.size, [a, b], [out], target, shared=WARPS)[0]
