"""The matmul for many tokens, on the tensor cores: F16 products, summed in F32.

The order of a sum's terms is free, so each of the four lanes that share a row unpacks a unit of its own, straight
into the operands of `mma`. The input already lies as the other operand, and is read through the cache. So there is
no barrier in the loop, and every card runs the same instructions. Shared memory only reorders the sums at the end.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.activations import fragment_start
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.formats import FORMATS
from pallas_kernels.formats.format import Codes, Floats
from pallas_kernels.jobs import own_job
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import fma_pairs, mma, pair, permute, subtract_pairs, widen
from pallas_kernels.threads.control import WARP, WARPS, loop, own_warp, rolled, split, thread, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_floats, store
from pallas_kernels.tiling import Tiled


@functools.partial(jax.jit, static_argnames=("tokens", "target"))
def matmul_tensor(matrix: Tiled, x: Any, jobs: jax.Array, epilogue: Epilogue, tokens: int, target: Target) -> jax.Array:
    """x [T, K] in the form of fragments; jobs of up to `tokens` rows -> [T, N], undefined in the other rows."""
    depth, tiles = target.tensor_depth if FORMATS[matrix.format].quantized else 1, tokens // 8
    height = WARPS * 16 * depth
    pitch = height + 4  # so that the lanes of a warp store to different banks

    def matmul_tensor_cores(
        matrix: Tiled, table: Ref, x: Any, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref
    ) -> None:
        (band, expert, first, end), me, (warp, lane) = own_job(jobs), thread(), own_warp()
        g, t = split(lane, 4)
        places = [warp * 16 * depth + 8 * i + g for i in range(2 * depth)]
        rows = [matrix.first + expert * matrix.stride + jnp.minimum(band * height + p, matrix.rows - 1) for p in places]
        # Rows past the job's end hold anything, which reaches only their own sums.
        start, tile = fragment_start(first + g, matrix.units) + t, x[0].shape[1] // 8

        def add_sixteen(piece: jax.Array, state: Any) -> Any:
            """The weights' registers shift along, since they cannot be indexed."""
            c, weights = list(state[0]), [_pairs(sixteens[0], matrix.format) for sixteens in state[1]]
            for step in range(2):
                inputs = [load(x[0], piece, 16, n * tile + 32 * step) for n in range(tiles)]
                for half, m in np.ndindex(2, depth):
                    (a0, a2), (a1, a3) = (row[4 * step + 2 * half :][:2] for row in weights[2 * m : 2 * m + 2])
                    for n, b in enumerate(inputs):
                        c[m * tiles + n] = mma(c[m * tiles + n], (a0, a1, a2, a3), b[2 * half : 2 * half + 2], target)
            return c, [[*sixteens[1:], sixteens[-1]] for sixteens in state[1]]

        def add_four_units(index: jax.Array, c: list[Any]) -> list[Any]:
            # Past the end of a row the input is zero.
            units = [matrix.read(table, row, jnp.minimum(4 * index + t, matrix.units - 1)) for row in rows]
            here, state = start + 256 * index, (c, list(map(_sixteens, units)))
            return loop(0, rolled(256, first), 64, lambda offset, state: add_sixteen(here + offset, state), state)[0]

        def finish(index: jax.Array, _: None) -> None:
            """Eight tokens of a column. Past the job's end, its last token is stored again."""
            eight, place = split(index, height)
            own, column = [jnp.minimum(8 * eight + i, end - first - 1) for i in range(8)], band * height + place
            values = [load_floats(sums, i * pitch + place)[0] * load_floats(x[1], first + i)[0] for i in own]
            when(column < matrix.rows)(lambda: epilogue.finish(out, [first + i for i in own], column, values))

        @when(first < end)
        def _() -> None:
            c = loop(0, -(-matrix.units // 4), 1, add_four_units, [[np.float32(0)] * 4] * (depth * tiles))
            corner = 2 * t * pitch + places[0]
            for m, n, i in np.ndindex(depth, tiles, 4):
                store(sums, corner, [c[m * tiles + n][i]], skip=(8 * n + i % 2) * pitch + 16 * m + 8 * (i // 2))
            barrier()
            loop(me, ((end - first + 7) >> 3) * height, WARPS * WARP, finish, None)

    out = jax.ShapeDtypeStruct((len(x[1]), matrix.rows), jnp.float32)
    blocks, inputs = len(jobs) * -(-matrix.rows // height), [matrix, matrix.table, x, jobs, epilogue]
    return launch(matmul_tensor_cores, blocks, inputs, [out], target, shared=tokens * pitch)[0]


def _sixteens(unit: Codes | Floats) -> list[Any]:
    """The words of each 16 weights; for codes, with their zero and the pair of their scale and offset."""
    if isinstance(unit, Floats):
        return [(unit.words[start : start + 8], None, None) for start in range(0, 32, 8)]
    factors = [pair(scale, -unit.floors[i] if unit.floors else np.float32(0)) for i, scale in enumerate(unit.scales)]
    return [(unit.words[4 * i : 4 * i + 4], np.int32(unit.zero), factors[i * len(factors) // 4]) for i in range(4)]


def _pairs(sixteen: Any, format: str) -> list[jax.Array]:
    """As pairs of F16 numbers."""
    words, zero, factors = sixteen
    if factors is None:
        return [x if format == "F16" else pair(widen(x, 0, "bf16"), widen(x, 1, "bf16")) for x in words]
    # A byte set into the mantissa of 1024 is that much more than 1024.
    zero, scale, offset = (0x6400 + zero) * 0x10001, permute(factors, 0, 0x1010), permute(factors, 0, 0x3232)
    codes = [subtract_pairs(permute(x, 0x64, selector), zero) for x in words for selector in (0x4140, 0x4342)]
    return [fma_pairs(code, scale, offset) for code in codes]
