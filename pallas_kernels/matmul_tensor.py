"""The matmul for many tokens, on the tensor cores of sm_80 and later: F16 products, summed in F32.

The order of a sum's terms is free, so each of the four lanes that share a row unpacks a unit of its own, straight
into the operands of `mma`. The input already lies as the other operand, and is read through the cache. So there is
no barrier in the loop, and every card runs the same instructions. Shared memory only reorders the sums at the end.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.activations import fragment_start
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.formats.format import Codes, Floats
from pallas_kernels.jobs import own_job
from pallas_kernels.target import Target
from pallas_kernels.threads import WARP, WARPS, Ref, barrier, launch, load, load_floats, loop, split, store, thread, when
from pallas_kernels.threads.arithmetic import fma_pairs, mma, pair, permute, subtract_pairs, widen
from pallas_kernels.tiling import Tiled


@functools.partial(jax.jit, static_argnames=("tokens", "target"))
def matmul_tensor(matrix: Tiled, x: Any, jobs: jax.Array, epilogue: Epilogue, tokens: int, target: Target) -> jax.Array:
    """x [T, K] in the form of fragments; jobs of up to `tokens` rows -> [T, N], undefined in the other rows."""
    depth, tiles = target.tensor_depth, tokens // 8
    height = WARPS * 16 * depth
    pitch = height + 4  # so that the lanes of a warp store to different banks

    def matmul_tensor_cores(matrix: Tiled, table: Ref, x: Any, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref) -> None:
        (band, expert, first, end), me = own_job(jobs), thread()
        warp, lane = split(me, WARP)
        g, t = split(lane, 4)
        places = [warp * 16 * depth + 8 * i + g for i in range(2 * depth)]
        rows = [matrix.first + expert * matrix.stride + jnp.minimum(band * height + p, matrix.rows - 1) for p in places]
        starts = [fragment_start(jnp.minimum(first + 8 * n + g, end - 1), matrix.units) + t for n in range(tiles)]

        def add_four_units(index: jax.Array, c: list[Any]) -> list[Any]:
            # Past the end of a row the input is zero.
            weights = [_pairs(matrix.read(table, row, jnp.minimum(4 * index + t, matrix.units - 1))) for row in rows]
            here, c = [start + 256 * index for start in starts], list(c)
            for step in range(8):
                inputs = [load(x[0], start, 16, 32 * step) for start in here]
                for half in range(2):
                    for m in range(depth):
                        (a0, a2), (a1, a3) = (row(2 * step + half) for row in weights[2 * m : 2 * m + 2])
                        for n, b in enumerate(inputs):
                            c[m * tiles + n] = mma(c[m * tiles + n], (a0, a1, a2, a3), b[2 * half : 2 * half + 2])
            return c

        def finish(index: jax.Array, _: None) -> None:
            token, place = split(index, height)
            value = load_floats(sums, token * pitch + place)[0] * load_floats(x[1], first + token)[0]
            column = band * height + place
            when(column < matrix.rows)(lambda: epilogue.finish(out, first + token, column, value))

        @when(first < end)
        def _() -> None:
            c = loop(0, -(-matrix.units // 4), 1, add_four_units, [[np.float32(0)] * 4] * (depth * tiles))
            corner = 2 * t * pitch + places[0]
            for m, n, i in np.ndindex(depth, tiles, 4):
                store(sums, corner, [c[m * tiles + n][i]], skip=(8 * n + i % 2) * pitch + 16 * m + 8 * (i // 2))
            barrier()
            loop(me, (end - first) * height, WARPS * WARP, finish, None)

    out = jax.ShapeDtypeStruct((len(x[1]), matrix.rows), jnp.float32)
    blocks, inputs = len(jobs) * -(-matrix.rows // height), [matrix, matrix.table, x, jobs, epilogue]
    return launch(matmul_tensor_cores, blocks, inputs, [out], target, shared=tokens * pitch)[0]


def _pairs(unit: Codes | Floats) -> Callable[[int], list[jax.Array]]:
    """Gives a unit's weights four at a time, as two pairs of F16 numbers."""
    if isinstance(unit, Floats):
        return lambda index: [
            word if unit.type == "f16" else pair(widen(word, 0, unit.type), widen(word, 1, unit.type))
            for word in unit.words[2 * index : 2 * index + 2]
        ]
    scales = [pair(scale, scale) for scale in unit.scales]
    offsets = [pair(-floor, -floor) for floor in unit.floors] if unit.floors else [0] * len(scales)

    def four(index: int) -> list[jax.Array]:
        # A byte set into the mantissa of 1024 is that much more than 1024.
        group, zero = index * len(scales) // 16, (0x6400 + unit.zero) * 0x10001
        codes = [subtract_pairs(permute(unit.words[index], 0x64, selector), zero) for selector in (0x4140, 0x4342)]
        return [fma_pairs(code, scales[group], offsets[group]) for code in codes]

    return four
