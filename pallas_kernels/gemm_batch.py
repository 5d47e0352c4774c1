"""The matmul of a quantized matrix for drafts and small batches, on the int8 tensor cores.

It is bound by bandwidth, so a block has few matrix rows, and its warps share out their slices. The next units are
under way from memory while the last ones are multiplied.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.projections import BandKernel
from pallas_kernels.quantized import Quantized, slices_of
from pallas_kernels.staging import Records, Tokens, record_bytes
from pallas_kernels.target import Target
from pallas_kernels.threads.control import div_mod, loop, thread_index, warp_in_block
from pallas_kernels.threads.memory import Ref, barrier, load, store
from pallas_kernels.threads.opcodes import THREADS, WARPS
from pallas_kernels.tiling import TILE, Fetched, Tiled


def gemm_batch(matrices: Sequence[Tiled], tokens: int, target: Target) -> BandKernel:
    """Returns the kernel for jobs of up to `tokens` rows, a multiple of 8. Its input is `Quantized`."""
    slices = slices_of(matrices[0], target)
    height = max(target.batch_rows, THREADS // slices)  # the matrix rows of a block
    warp_slices = slices // WARPS

    def sum_slices(
        matrix: Tiled, table: Ref, x: Quantized, job: Sequence[jax.Array], first_row: jax.Array, shared: Ref
    ) -> None:
        expert, first, _ = job
        grouping = matrix.grouping
        warp, lane = warp_in_block()
        g, t = div_mod(lane, 4)
        records = Records(shared, grouping)
        tile, slice = div_mod(thread_index() >> 3, slices)
        band_rows = [start + tile * TILE + (lane & 7) for start in range(0, height, THREADS // slices)]
        rows = [matrix.data_row(expert, first_row + row) for row in band_rows]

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

        shape = warp_slices, height // 16, tokens // 8, 4
        zeros = jax.tree.map(np.float32, np.zeros(shape).tolist())
        sums, _ = loop(0, matrix.units, slices, add_units, (zeros, fetch(0)))
        corner = (2 * t * height + g) * WARPS + warp
        for m, n, i in np.ndindex(shape[1:]):
            index = (8 * n + i % 2) * height + 16 * m + 8 * (i // 2)
            store(shared, corner, [slice_sums[m][n][i] for slice_sums in sums], skip=index * WARPS)

    record_words = max(record_bytes(matrix.grouping) for matrix in matrices) // 4
    shared = height * slices * max(record_words, tokens)
    return BandKernel("matmul_batch", sum_slices, tokens, height, slices, shared)
