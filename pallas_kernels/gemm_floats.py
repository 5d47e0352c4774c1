"""The matmul of an F16 or BF16 matrix for a prefill, on the tensor cores: F16 products, summed in F32.

The order of a sum's terms is free, so each of the four lanes that share a row reads a unit of its own, straight into
the operands of `mma`. The input already lies as the other operand, and is read through the cache. So there is no
barrier in the loop. Shared memory only reorders the sums at the end.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.activations import fragment_start
from pallas_kernels.epilogue import Epilogue
from pallas_kernels.jobs import block_job
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import from_half, pack_halves
from pallas_kernels.threads.control import div_mod, loop, opaque_bound, warp_in_block, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_float, store
from pallas_kernels.threads.opcodes import WARPS
from pallas_kernels.threads.tensor_cores import mma
from pallas_kernels.tiling import Tiled

_ROWS = WARPS * 16  # the matrix rows of a block
_PITCH = _ROWS + 4  # the row stride of its sums, so that the lanes of a warp store to different banks


@functools.partial(jax.jit, static_argnames=("tokens", "target"))
def gemm_floats(matrix: Tiled, x: Any, jobs: jax.Array, epilogue: Epilogue, tokens: int, target: Target) -> jax.Array:
    """Multiplies the rows of x [T, K] that `jobs` name, and returns [T, N], which is undefined in the other rows.

    x is in the layout of fragments. A job has up to `tokens` rows.
    """
    tiles = tokens // 8

    def as_f16(pair: jax.Array) -> jax.Array:
        if matrix.format == "F16":
            return pair
        return pack_halves(from_half(pair, 0, "bf16"), from_half(pair, 1, "bf16"))

    def matmul_floats(matrix: Tiled, x: Any, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref) -> None:
        band, expert, first, end = block_job(jobs)
        fragments, scales = x
        warp, lane = warp_in_block()
        g, t = div_mod(lane, 4)
        band_row = warp * 16 + g
        rows = [matrix.data_row(expert, band * _ROWS + band_row + offset) for offset in (0, 8)]
        # Rows past the job's end hold anything, which reaches only their own sums.
        start = fragment_start(first + g, matrix.units) + t
        tile_pieces = fragments.shape[1] // 8

        def add_sixteen(piece: jax.Array, state: Any) -> Any:
            """Adds 16 weights of each lane's unit. Their registers shift along, since they cannot be indexed."""
            c, words = state
            upper, lower = (list(map(as_f16, row[:8])) for row in words)
            for step in range(2):
                inputs = [load(fragments, piece, 16, n * tile_pieces + 32 * step) for n in range(tiles)]
                for half in range(2):
                    i = 4 * step + 2 * half
                    a = upper[i], lower[i], upper[i + 1], lower[i + 1]
                    c = [mma(tile, a, b[2 * half : 2 * half + 2], target) for tile, b in zip(c, inputs, strict=True)]
            return c, [[*row[8:], *row[-8:]] for row in words]

        def add_four_units(index: jax.Array, c: list[Any]) -> list[Any]:
            # Past the end of a row the input is zero.
            words = [list(matrix.read(None, row, jnp.minimum(4 * index + t, matrix.units - 1)).words) for row in rows]
            piece = start + 256 * index
            c, _ = loop(
                0, opaque_bound(256, first), 64, lambda skip, state: add_sixteen(piece + skip, state), (c, words)
            )
            return c

        def read_sum(token: jax.Array, band_row: jax.Array) -> jax.Array:
            return load_float(sums, token * _PITCH + band_row) * load_float(scales, first + token)

        @when(first < end)
        def _() -> None:
            c = loop(0, ceil_div(matrix.units, 4), 1, add_four_units, [[np.float32(0)] * 4] * tiles)
            for n, i in np.ndindex(tiles, 4):
                store(sums, 2 * t * _PITCH + band_row, [c[n][i]], skip=(8 * n + i % 2) * _PITCH + 8 * (i // 2))
            barrier()
            epilogue.finish_tile(out, read_sum, (first, end), band * _ROWS, _ROWS)

    _, scales = x
    out = jax.ShapeDtypeStruct((len(scales), matrix.rows), jnp.float32)
    blocks = len(jobs) * ceil_div(matrix.rows, _ROWS)
    return launch(matmul_floats, blocks, [matrix, x, jobs, epilogue], [out], target, shared=tokens * _PITCH)[0]
