"""The matmul of a quantized matrix for a prefill, on the int8 tensor cores.

A block takes one unit of its rows and of its tokens at a time through shared memory, while the next is under way from
memory. It goes through the slices in turn. The registers have room only for one slice's sums, so each thread keeps its
totals in shared memory.
"""

import functools
import operator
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
from pallas_kernels.threads.memory import Ref, Region, barrier, load, load_floats, store
from pallas_kernels.threads.opcodes import THREADS, WARP, WARPS
from pallas_kernels.tiling import Tiled

_ROWS = THREADS  # the matrix rows of a block, each of which a thread unpacks
_WARP_TOKENS = 32
_MMAS_AT_ONCE = 16  # the most whose results fit in the registers


@functools.partial(jax.jit, static_argnames=("tokens", "target"))
def gemm_prefill(
    matrix: Tiled, x: Quantized, jobs: jax.Array, epilogue: Epilogue, tokens: int, target: Target
) -> jax.Array:
    """Multiplies the rows of x [T, K] that `jobs` name, and returns [T, N], which is undefined in the other rows.

    A job has up to `tokens` rows.
    """
    slices = slices_of(matrix, target)
    grouping = matrix.grouping
    warp_tokens = min(tokens, _WARP_TOKENS)
    warp_columns = tokens // warp_tokens
    warp_rows = _ROWS * warp_columns // WARPS
    # A warp's tiles of 16 rows and 8 tokens, in each of which a lane has four sums.
    row_tiles = warp_rows // 16
    token_tiles = warp_tokens // 8
    step = max(1, _MMAS_AT_ONCE // (grouping.groups * token_tiles))  # row tiles between branches
    copies = Quantized.pieces_for(grouping)
    # Shared memory holds the weights' records, the totals, and each field of the tokens.
    sizes = [_ROWS * record_bytes(grouping), 4 * _ROWS * tokens, *(tokens * size * count for size, count in copies)]
    *starts, shared_bytes = np.cumsum(sizes).tolist()

    def matmul_prefill(
        matrix: Tiled, table: Ref, x: Quantized, jobs: Ref, epilogue: Epilogue, out: Ref, shared: Ref
    ) -> None:
        band, expert, first, end = block_job(jobs)
        thread = thread_index()
        warp, lane = warp_in_block()
        warp_row, warp_column = div_mod(warp, warp_columns)
        records = Records(shared, grouping)
        totals, *parts = (Region(shared, start) for start in starts)
        staged = Quantized(*parts)
        row = matrix.data_row(expert, band * _ROWS + thread)
        pieces = [
            (part, start) for part, (_, count) in enumerate(copies) for start in range(0, tokens * count, THREADS)
        ]

        def fetch_piece(unit: Any, part: int, start: int) -> list[jax.Array]:
            """Rows past the job's end hold anything, which reaches only their own sums."""
            size, count = copies[part]
            piece = first * count + jnp.minimum(start + thread, tokens * count - 1)
            return load(x[part], unit * (x.rows * count) + jnp.minimum(piece, x.rows * count - 1), size)

        def stage_piece(part: int, start: int, words: list[jax.Array]) -> None:
            write = functools.partial(store, staged[part], thread, words, skip=start)
            _, count = copies[part]
            left = tokens * count - start
            if left < THREADS:
                when(thread < left)(write)
            else:
                write()

        def fetch(unit: Any) -> Any:
            return matrix.fetch(row, unit), [fetch_piece(unit, *piece) for piece in pieces]

        def read_tokens(tile: int) -> Tokens:
            start = warp_column * warp_tokens
            words = load(staged.codes, 4 * start + lane, 16, skip=WARP * tile)
            return Tokens(words, [staged.factors_for(grouping, start + 2 * (lane & 3), 8 * tile + i) for i in range(2)])

        def add_unit(slice: jax.Array, unit: jax.Array, state: Any) -> Any:
            sums, (weights, inputs) = state
            codes = matrix.unpack(table, weights)
            barrier()
            records.write(thread, codes)
            for piece, words in zip(pieces, inputs, strict=True):
                stage_piece(*piece, words)
            next_slice = jnp.minimum(slice + 1, matrix.units - 1)
            fetched = fetch(jnp.where(unit + slices < matrix.units, unit + slices, next_slice))
            barrier()
            operands = list(map(read_tokens, range(token_tiles)))
            start = warp_row * warp_rows

            def multiply(first_tile: int, sums: list[Any]) -> list[Any]:
                tiles = enumerate(sums, first_tile)
                return [records.multiply(start, 16 * tile, lane, operands, c, target) for tile, c in tiles]

            # The branches also keep ptxas from starting every `mma` at once, for which it would spill registers.
            results = []
            for tile in range(0, row_tiles, step):
                has_rows = band * _ROWS + start + 16 * tile < matrix.rows
                results += jax.lax.cond(has_rows, functools.partial(multiply, tile), list, sums[tile : tile + step])
            return results, fetched

        def add_slice(slice: jax.Array, fetched: Any) -> Any:
            zeros = [[[np.float32(0)] * 4] * token_tiles] * row_tiles
            sums, fetched = loop(slice, matrix.units, slices, functools.partial(add_unit, slice), (zeros, fetched))
            for tile, c in enumerate(c for row_tile in sums for c in row_tile):
                before = load_floats(totals, thread, 4, skip=tile * THREADS)
                store(totals, thread, list(map(operator.add, before, c)), skip=tile * THREADS)
            return fetched

        def read_total(token: jax.Array, band_row: jax.Array) -> jax.Array:
            warp_row, row_in_warp = div_mod(band_row, warp_rows)
            warp_column, token_in_warp = div_mod(token, warp_tokens)
            tile = (row_in_warp >> 4) * token_tiles + (token_in_warp >> 3)
            owner = (warp_row * warp_columns + warp_column) * WARP + 4 * (band_row & 7) + (token >> 1 & 3)
            return load_floats(totals, 4 * (tile * THREADS + owner) + (band_row >> 2 & 2) + (token & 1))[0]

        @when(first < end)
        def _() -> None:
            fetched = fetch(0)
            for tile in range(row_tiles * token_tiles):
                store(totals, thread, [np.float32(0)] * 4, skip=tile * THREADS)
            loop(0, slices, 1, add_slice, fetched)
            barrier()
            epilogue.finish_tile(out, read_total, (first, end), band * _ROWS, _ROWS)

    out = jax.ShapeDtypeStruct((x.rows, matrix.rows), jnp.float32)
    blocks = len(jobs) * ceil_div(matrix.rows, _ROWS)
    inputs = [matrix, matrix.table, x, jobs, epilogue]
    return launch(matmul_prefill, blocks, inputs, [out], target, shared=shared_bytes // 4)[0]
