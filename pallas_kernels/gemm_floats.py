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
from pallas_kernels.jobs import own_job
from pallas_kernels.target import Target
from pallas_kernels.threads.arithmetic import pair, widen
from pallas_kernels.threads.control import WARPS, loop, own_warp, rolled, split, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_floats, store
from pallas_kernels.threads.tensor_cores import mma
from pallas_kernels.tiling import Tiled

_ROWS = WARPS * 16  # of a block
_PITCH = _ROWS + 4  # of its sums, so that the lanes of a warp store to different banks


@functools.partial(jax.jit, static_argnames=("tokens", "target"))
def matmul_floats(matrix: Tiled, x: Any, jobs: jax.Array, epilogue: Epilogue, tokens: int, target: Target) -> jax.Array:
    """x [T, K] in the form of fragments; jobs of up to `tokens` rows -> [T, N], undefined in the other rows."""
    tiles = tokens // 8

    def as_f16(word: jax.Array) -> jax.Array:
        return word if matrix.format == "F16" else pair(widen(word, 0, "bf16"), widen(word, 1, "bf16"))

    def matmul_floats(matrix: Tiled, x: Any, jobs: Ref, epilogue: Epilogue, out: Ref, sums: Ref) -> None:
        band, expert, first, end = own_job(jobs)
        fragments, scales = x
        warp, lane = own_warp()
        g, t = split(lane, 4)
        place = warp * 16 + g
        rows = [matrix.data_row(expert, band * _ROWS + place + offset) for offset in (0, 8)]
        # Rows past the job's end hold anything, which reaches only their own sums.
        start = fragment_start(first + g, matrix.units) + t
        tile_pieces = fragments.shape[1] // 8

        def add_sixteen(piece: jax.Array, state: Any) -> Any:
            """The weights' registers shift along, since they cannot be indexed."""
            c, words = state
            upper, lower = (list(map(as_f16, row[:8])) for row in words)
            for step in range(2):
                inputs = [load(fragments, piece, 16, n * tile_pieces + 32 * step) for n in range(tiles)]
                for half in range(2):
                    i = 4 * step + 2 * half
                    a = upper[i], lower[i], upper[i + 1], lower[i + 1]
                    c = [mma(own, a, b[2 * half : 2 * half + 2], target) for own, b in zip(c, inputs, strict=True)]
            return c, [[*row[8:], *row[-8:]] for row in words]

        def add_four_units(index: jax.Array, c: list[Any]) -> list[Any]:
            # Past the end of a row the input is zero.
            words = [list(matrix.read(None, row, jnp.minimum(4 * index + t, matrix.units - 1)).words) for row in rows]
            here = start + 256 * index
            return loop(0, rolled(256, first), 64, lambda skip, state: add_sixteen(here + skip, state), (c, words))[0]

        def read_sum(token: jax.Array, place: jax.Array) -> jax.Array:
            return load_floats(sums, token * _PITCH + place)[0] * load_floats(scales, first + token)[0]

        @when(first < end)
        def _() -> None:
            c = loop(0, -(-matrix.units // 4), 1, add_four_units, [[np.float32(0)] * 4] * tiles)
            for n, i in np.ndindex(tiles, 4):
                store(sums, 2 * t * _PITCH + place, [c[n][i]], skip=(8 * n + i % 2) * _PITCH + 8 * (i // 2))
            barrier()
            epilogue.finish_tile(out, read_sum, (first, end), band * _ROWS, _ROWS)

    out = jax.ShapeDtypeStruct((len(x[1]), matrix.rows), jnp.float32)
    blocks = len(jobs) * -(-matrix.rows // _ROWS)
    return launch(matmul_floats, blocks, [matrix, x, jobs, epilogue], [out], target, shared=tokens * _PITCH)[0]
