"""Runs the matmuls that share an input in one launch. Their matrices may have different types.

The GEMV and the batch GEMM each say how a thread block sums the slices of a band of matrix rows. This module gives the
blocks their bands, and finishes the sums.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.activations import InputLayout, input_shapes
from pallas_kernels.epilogue import Epilogue, gated
from pallas_kernels.jobs import block_job
from pallas_kernels.quantized import GROUP, Quantized
from pallas_kernels.target import Target, ceil_div
from pallas_kernels.threads.arithmetic import ordered_sum
from pallas_kernels.threads.control import div_mod, loop, opaque_bound, thread_index, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, Region, barrier, load_float, load_floats, store
from pallas_kernels.threads.opcodes import THREADS, WARP
from pallas_kernels.tiling import Tiled


class Projection(NamedTuple):
    """A matrix, and what is done with its sums."""

    matrix: Tiled
    epilogue: Epilogue = Epilogue()


class BandKernel(NamedTuple):
    """How a thread block multiplies up to `tokens` rows of the input by a band of `height` matrix rows."""

    name: str
    # Takes a matrix, its table, the input, a job, the band's first row and the shared memory. It leaves the sums there,
    # as [token, height, slices].
    sum_slices: Callable[[Tiled, Ref, Any, Sequence[jax.Array], jax.Array, Ref], None]
    tokens: int
    height: int
    slices: int
    shared: int  # the words of shared memory that it needs

    def for_each_sum(self, shared: Ref, job: Sequence[jax.Array], use: Callable[..., None]) -> None:
        """Waits for the slices, adds them in order, and calls `use(token, row, sum)`, counting within the block."""
        _, first, end = job

        def add_slices(index: jax.Array) -> None:
            use(*div_mod(index, self.height), ordered_sum(load_floats(shared, index, self.slices)))

        barrier()
        _share_out((end - first) * self.height, self.tokens * self.height, add_slices)


@functools.partial(jax.jit, static_argnames=("make_kernel", "tokens", "length", "gated_layout", "target"))
def multiply(
    make_kernel: Callable[[Sequence[Tiled], int, Target], BandKernel],
    projections: Sequence[Projection],
    x: Any,
    jobs: jax.Array,
    into: Sequence[Any] | None,
    tokens: int,
    length: int,
    gated_layout: InputLayout | None,
    target: Target,
) -> list[Any]:
    """Multiplies the rows of x that `jobs` name, up to `tokens` in each job, and returns [length, N] for each matrix.

    The rows that no job names are those of `into`, or undefined. With a `gated_layout`, the matrices are a gate and an
    up projection, and their one result is in that layout.
    """
    matrices = [matrix for matrix, _ in projections]
    if gated_layout == "bytes":
        target = dataclasses.replace(target, few_depth=target.quantizing_depth)
    kernel = make_kernel(matrices, tokens, target)
    if gated_layout:
        out = input_shapes(gated_layout, length, matrices[0].rows, target)
        return [_project_gated(kernel, projections, x, jobs, out, target)]
    outs: Sequence[Any] = into or [jax.ShapeDtypeStruct((length, matrix.rows), jnp.float32) for matrix in matrices]
    return _project(kernel, projections, x, jobs, outs, target)


def _project(
    kernel: BandKernel, projections: Sequence[Projection], x: Any, jobs: jax.Array, outs: Sequence[Any], target: Target
) -> list[jax.Array]:
    """Multiplies the rows of x that `jobs` name by each matrix, into `outs`. The grid has all the matrices' bands."""
    bands = [ceil_div(matrix.rows, kernel.height) for matrix, _ in projections]

    def body(projections: Any, tables: list[Ref], x: Any, jobs: Ref, outs: list[Ref], shared: Ref) -> None:
        band, *job = block_job(jobs)
        _, first, end = job

        def multiply_band(index: int) -> None:
            matrix, epilogue = projections[index]
            first_row = (band - sum(bands[:index])) * kernel.height

            def finish(token: jax.Array, row: jax.Array, value: jax.Array) -> None:
                column = first_row + row
                when(column < matrix.rows)(lambda: epilogue.finish(outs[index], [first + token], column, [value]))

            kernel.sum_slices(matrix, tables[index], x, job, first_row, shared)
            kernel.for_each_sum(shared, job, finish)

        def choose(index: int) -> None:
            if index == len(bands) - 1:
                multiply_band(index)
            else:
                jax.lax.cond(band < sum(bands[: index + 1]), lambda: multiply_band(index), lambda: choose(index + 1))

        when(first < end)(lambda: choose(0))

    body.__name__ = kernel.name if len(projections) == 1 else f"{kernel.name}_fused"
    inputs = [list(projections), [matrix.table for matrix, _ in projections], x, jobs]
    return launch(body, len(jobs) * sum(bands), inputs, [list(outs)], target, kernel.shared)[0]


def _project_gated(
    kernel: BandKernel, projections: Sequence[Projection], x: Any, jobs: jax.Array, out: Any, target: Target
) -> Any:
    """Computes silu(gate(x)) * up(x) for the rows that `jobs` name. A block takes the same rows of both matrices.

    If `out` is `Quantized`, a block takes enough bands for a whole group of the next matmul's input.
    """
    rows = projections[0].matrix.rows
    quantizes = isinstance(out, Quantized)
    width = max(kernel.height, GROUP) if quantizes else kernel.height  # the result's columns that a block computes
    area = kernel.tokens * width

    def body(projections: Any, tables: list[Ref], x: Any, jobs: Ref, out: Any, shared: Ref) -> None:
        part, *job = block_job(jobs)
        _expert, first, end = job
        first_column = part * width
        kept = Region(shared, 4 * kernel.shared)  # [token, width]: the gates, and then any results to quantize

        def keep_gate(token: jax.Array, column: jax.Array, gate: jax.Array) -> None:
            store(kept, token * width + column, [gate])

        def apply_gate(token: jax.Array, column: jax.Array, up: jax.Array) -> None:
            result = gated(up, load_float(kept, token * width + column))
            if quantizes:
                store(kept, token * width + column, [result])
            else:
                store(out, (first + token) * rows + first_column + column, [result])

        def multiply_matrix(index: int, use: Callable[..., None]) -> None:
            matrix, epilogue = projections[index]

            def multiply_band(start: Any, _: None = None) -> None:
                def finish(token: jax.Array, row: jax.Array, value: jax.Array) -> None:
                    column = first_column + start + row
                    when(column < rows)(lambda: use(token, start + row, epilogue.add_bias(value, column)))

                kernel.sum_slices(matrix, tables[index], x, job, first_column + start, shared)
                kernel.for_each_sum(shared, job, finish)
                barrier()

            if width == kernel.height:
                multiply_band(0)
            else:
                loop(0, opaque_bound(width, first), kernel.height, multiply_band)

        def write_quad(index: jax.Array) -> None:
            token, quad = div_mod(index, width // 4)
            values = load_floats(kept, jnp.minimum(index, area // 4 - 1), 4)
            quads = rows // 4
            out.write(first + token, jnp.where(first + token < end, (first_column >> 2) + quad, quads), quads, values)

        @when(first < end)
        def _() -> None:
            multiply_matrix(0, keep_gate)
            multiply_matrix(1, apply_gate)
            if quantizes:
                whole_warps = ((end - first) * (width // 4) + WARP - 1) & -WARP  # all lanes make the shuffles
                _share_out(whole_warps, area // 4, write_quad)

    body.__name__ = f"{kernel.name}_gated"
    inputs = [list(projections), [matrix.table for matrix, _ in projections], x, jobs]
    return launch(body, len(jobs) * ceil_div(rows, width), inputs, [out], target, kernel.shared + area)[0]


def _share_out(count: jax.Array, most: int, body: Callable[[jax.Array], None]) -> None:
    """Calls `body(i)` for each i below `count`, on the block's threads. The compiler would unroll a loop too far."""
    for start in range(0, most, THREADS):
        index = start + thread_index()
        when(index < count)(functools.partial(body, index))
