"""What comes before attention: the heads' norms, RoPE, and the store of the new keys and values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.rope import Rope, floats_from, normalised, rotated
from pallas_kernels.attention.tiles import PageTables
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.control import div_mod, loop, warp_in_grid, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, load, store
from pallas_kernels.threads.opcodes import WARP, WARPS

_Q, _K, _V = range(3)


@functools.partial(jax.jit, static_argnames=("heads", "epsilons", "interleaved", "target"))
def store_kv(
    qkv: list[jax.Array | None],
    norms: list[jax.Array | None],
    angles: jax.Array,
    locations: jax.Array,
    tables: PageTables,
    kv_cache: list[Pages],
    heads: int,
    epsilons: tuple[float, float],
    interleaved: bool,
    target: Target,
) -> list[Any]:
    """Stores the new keys and values, and returns the queries [T, heads, size] and the KV cache.

    qkv:       each [T, some heads]. A head of q may be followed by as many other numbers.
    angles:    [T, 2, pairs], cosines and sines
    locations: [T, 2], each row's sequence and position, or -1

    The queries are scaled so that a score is a logarithm to base 2. With 0 `heads`, there are none.
    """
    rows = len(locations)
    pairs = angles.shape[2]
    size = kv_cache[0].size
    kv_heads = kv_cache[0].heads

    def store_keys_and_values(
        qkv: Any, norms: Any, angles: Ref, locations: Ref, tables: PageTables, out: Ref, kv_cache: Any
    ) -> None:
        """A row has a warp for each of its query heads, then for each key, and then for each value."""
        warp, lane = warp_in_grid()
        row, head = div_mod(warp, heads + 2 * kv_heads)
        sequence, position = load(locations, jnp.minimum(row, rows - 1), 8)

        def write_head(source: int, head: jax.Array, write: Callable[[jax.Array, jax.Array], None]) -> None:
            width = qkv[source].shape[1]
            head_stride = width // (heads if source == _Q else kv_heads)
            vector = floats_from(qkv[source], row * width + head * head_stride)
            if source != _V:
                rope = Rope(pairs, interleaved, floats_from(angles, row * 2 * pairs))
                vector = rotated(normalised(vector, size, norms[source], epsilons[source], lane), rope)
            loop(0, size, WARP, lambda start, _: write(start + lane, vector(start + lane)))

        def write_query(dimension: jax.Array, value: jax.Array) -> None:
            store(out, (row * heads + head) * size + dimension, [value * (size**-0.5 / math.log(2))])

        def write_to_cache(source: int) -> None:
            side = source - _K
            kv_head = head - heads - side * kv_heads
            page, token = div_mod(position, PAGE)
            head_page = tables.page(sequence, page) * kv_heads + kv_head
            write_head(source, kv_head, functools.partial(kv_cache[side].write, head_page, token))

        in_use = (row < rows) & (position >= 0)
        if heads:
            when(in_use & (head < heads))(lambda: write_head(_Q, head, write_query))
        when(in_use & (head >= heads) & (head < heads + kv_heads))(lambda: write_to_cache(_K))
        when(in_use & (head >= heads + kv_heads))(lambda: write_to_cache(_V))

    blocks = ceil_div(rows * (heads + 2 * kv_heads), WARPS)
    out = jax.ShapeDtypeStruct((rows, heads, size), jnp.float32) if heads else None
    return launch(store_keys_and_values, blocks, [qkv, norms, angles, locations, tables], [out, kv_cache], target)
