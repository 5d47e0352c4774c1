"""What comes before attention: the heads' norms, RoPE, and the store of the new keys and values."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.tiles import Tables
from pallas_kernels.attention.turning import Turns, floats_from, normalised, rotated
from pallas_kernels.target import Target
from pallas_kernels.threads.control import WARP, WARPS, loop, split, warp, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, store


@functools.partial(jax.jit, static_argnames=("heads", "epsilons", "interleaved", "target"))
def store_rows(
    qkv: list[jax.Array | None],
    norms: list[jax.Array | None],
    angles: jax.Array,
    places: jax.Array,
    tables: Tables,
    pools: list[Pages],
    heads: int,
    epsilons: tuple[float, float],
    interleaved: bool,
    target: Target,
) -> list[Any]:
    """q, k and v [T, some heads]; `angles` [T, 2, pairs] of cosines and sines; `places` [T, 2] of each row's
    sequence and position, or -1. A head of q may be followed by as many other numbers.

    Gives the queries [T, heads, size], scaled so that a score is a logarithm to base 2, and the pools. With 0
    `heads`, there are no queries.
    """
    rows, pairs, size, kv_heads = len(places), angles.shape[2], pools[0].size, pools[0].heads

    def store_keys_and_values(
        qkv: Any, norms: Any, angles: Ref, places: Ref, tables: Tables, out: Ref, pools: Any
    ) -> None:
        index, lane = warp()
        row, head = split(index, heads + 2 * kv_heads)
        sequence, position = load(places, jnp.minimum(row, rows - 1), 8)

        def each_block(which: int, head: jax.Array, write: Any) -> None:
            width = qkv[which].shape[1]
            numbers = floats_from(qkv[which], row * width + head * (width // (kv_heads if which else heads)))
            if which < 2:
                turns = Turns(pairs, interleaved, floats_from(angles, row * 2 * pairs))
                numbers = rotated(normalised(numbers, size, norms[which], epsilons[which], lane), turns)
            loop(0, size, WARP, lambda d, _: write(d + lane, numbers(d + lane)), None)

        def write_query(dimension: jax.Array, value: jax.Array) -> None:
            store(out, (row * heads + head) * size + dimension, [value * (size**-0.5 / math.log(2))])

        def store_in_pool(which: int) -> None:
            own, (page, token) = head - heads - which * kv_heads, split(position, PAGE)
            sheet = tables.page(sequence, page) * kv_heads + own
            each_block(1 + which, own, functools.partial(pools[which].write, sheet, token))

        used = (row < rows) & (position >= 0)
        if heads:
            when(used & (head < heads))(lambda: each_block(0, head, write_query))
        when(used & (head >= heads) & (head < heads + kv_heads))(lambda: store_in_pool(0))
        when(used & (head >= heads + kv_heads))(lambda: store_in_pool(1))

    blocks, out = -(-rows * (heads + 2 * kv_heads) // WARPS), jax.ShapeDtypeStruct((rows, heads, size), jnp.float32)
    return launch(
        store_keys_and_values, blocks, [qkv, norms, angles, places, tables], [out if heads else None, pools], target
    )
