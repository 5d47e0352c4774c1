"""The matmul of a quantized matrix for drafts and small batches, on the int8 tensor cores.

It is bound by bandwidth, so a block has few matrix rows, and its warps share out their slices. The next units are
under way from memory while the last ones are multiplied.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.epilogue import Epilogue
from pallas_kernels.jobs import block_job
from pallas_kernels.quantized import Quantized, slices_of
from pallas_kernels.staging import Records, Tokens, record_bytes
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.control import div_mod, loop, thread_index, warp_in_block, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, store
from pallas_kernels.threads.opcodes import THREADS, WARPS
from pallas_kernels.tiling import TILE, Fetched, Tiled


@functools.partial(jax.jit, static_argnames="target")
def gemm_batch(matrix: Tiled, x: Quantized, jobs: jax.Array, epilogue: Epilogue, target: Target) -> jax.Array:
    """Multiplies the rows of x [T, K] that `jobs` name, and returns [T, N], which is undefined in the other rows.

    A job has up to `target.batch_tokens` rows.
    """
    tokens = target.batch_tokens
    slices = slices_of(matrix, target)
    height = max(target.batch_rows, THREADS // slices)  # the matrix rows of a block
    warp_slices = slices // WARPS
    grouping = matrix.grouping

    def matmul_batch(
        matrix: Tiled, table: Ref, x: Quantized, jobs: Ref, epilogue: Epilogue, out: Ref, shared: Ref
    ) -> None:
        band, expert, first, end = block_job(jobs)
        warp, lane = warp_in_block()
        g, t = div_mod(lane, 4)
        records = Records(shared, grouping)
        tile, slice = div_mod(thread_index() >> 3, slices)
        band_rows = [start + tile * TILE + (lane & 7) for start in range(0, height, THREADS // slices)]
        rows = [matrix.data_row(expert, band * height + row) for row in band_rows]

        def fetch(start: Any) -> list[Fetched]:
            return [matrix.fetch(row, jnp.minimum(start + slice, matrix.units - 1)) for row in rows]

        def read_tokens(unit: jax.Array, octet: int) -> Tokens:
            def index_of(token: jax.Array) -> jax.Array:
                """Rows past the job's end hold anything, which reaches only their own sums."""
                unit_start = jnp.minimum(unit, matrix.units - 1) * x.rows
                return unit_start + jnp.minimum(first + 8 * octet + token, x.rows - 1)

            operand, *columns = map(index_of, (g, 2 * t, 2 * t + 1))
            return Tokens(load(x.codes, 4 * operand + t, 16), [x.factors_for(grouping, column) for column in columns])

        def multiply(start: jax.Array, warp_slice: int, sums: list[Any]) -> list[Any]:
            """Adds the next unit of one of the warp's slices."""
            inputs = [read_tokens(start + warp * warp_slices + warp_slice, octet) for octet in range(tokens // 8)]
            first_record = warp * warp_slices * height
            skips = range(warp_slice * height, (warp_slice + 1) * height, 16)
            return [
                records.multiply(first_record, skip, lane, inputs, c, target)
                for skip, c in zip(skips, sums, strict=True)
            ]

        def add_units(start: jax.Array, state: Any) -> Any:
            sums, fetched = state
            for row, registers in zip(band_rows, fetched, strict=True):
                unit = matrix.unpack(table, registers)
                if matrix.units % slices:
                    unit = unit.zero_unless(start + slice < matrix.units)
                records.write(slice * height + row, unit)
            fetched = jax.lax.cond(start + slices < matrix.units, lambda: fetch(start + slices), lambda: fetched)
            barrier()
            results = [multiply(start, i, slice_sums) for i, slice_sums in enumerate(sums)]
            barrier()
            return results, fetched

        @when(first < end)
        def _() -> None:
            shape = warp_slices, height // 16, tokens // 8, 4
            zeros = jax.tree.map(np.float32, np.zeros(shape).tolist())
            sums, _ = loop(0, matrix.units, slices, add_units, (zeros, fetch(0)))
            corner = (2 * t * height + g) * WARPS + warp
            for m, n, i in np.ndindex(shape[1:]):
                index = (8 * n + i % 2) * height + 16 * m + 8 * (i // 2)
                store(shared, corner, [slice_sums[m][n][i] for slice_sums in sums], skip=index * WARPS)
            barrier()
            epilogue.finish_slices(out, shared, slices, (first, end), band * height, height)

    out = jax.ShapeDtypeStruct((x.rows, matrix.rows), jnp.float32)
    blocks = len(jobs) * ceil_div(matrix.rows, height)
    shared = height * slices * max(record_bytes(grouping) // 4, tokens)
    return launch(matmul_batch, blocks, [matrix, matrix.table, x, jobs, epilogue], [out], target, shared)[0]
