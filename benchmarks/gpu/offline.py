"""Compiles for an absent GPU, and reads what comes out. A task is an architecture, then a kernel or a step."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu.absent import AbsentMesh, Shape
from benchmarks.gpu.gpus import absent_devices
from benchmarks.gpu.inspection import captured_output, inspect_kernels
from benchmarks.gpu.steps import Check
from jinfer.backends.isolation import Result, serve
from jinfer.backends.pallas.backend import PallasBackend
from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.pallas.requirements import target_of
from jinfer.backends.trials import trial
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch, pack
from jinfer.ops.embed import embed
from jinfer.ops.linear import add_projection, project_gated
from jinfer.ops.matrix import NO_NORM, Linear, WeightMatrix
from jinfer.weights.formats import BY_NAME

devices_for = functools.cache(absent_devices)


def task(name: str) -> Result:
    architecture, rest = name.split(maxsplit=1)
    devices = devices_for(architecture, 2 if " split " in rest else 1)
    mesh = AbsentMesh(devices, PallasBackend(target=target_of(devices[0])))

    def compile(function: Callable[..., Any], *arguments: Any) -> None:
        mesh.compile(function, *arguments)
        mesh.wanted[-1].compile()

    with captured_output() as output, tempfile.TemporaryDirectory() as folder:
        if rest.startswith("27B"):
            result = Check(mesh, Path(folder), *rest.removeprefix("27B ").rsplit(maxsplit=1)).run()
        else:
            result = compile_kernel(compile, mesh.backend, Kernel.named(rest))
        return inspect_kernels(output(), architecture) | result


def compile_kernel(compile: Callable[..., Any], backend: Backend, kernel: Kernel) -> Result:
    if kernel.op.operation != "matmul":
        function, arguments = trial(kernel, backend)
        every = kernel.op.operation != "attention" or kernel.op.details[0] == "64"  # its variants differ little
        compile(lambda *arguments: function(*arguments)[: None if every else 2], *arguments)
        return {}

    def down(x: jax.Array, layer: Linear, batch: Batch) -> jax.Array:
        return add_projection(embed(layer.weight, batch.tokens, batch.rows)[:, :5120], x, layer, batch.rows)

    def hidden(x: jax.Array, layer: Linear, batch: Batch) -> Any:
        """Of the fused kernels, this one needs the most registers."""
        return project_gated(x, NO_NORM, layer, layer, batch.rows, next_layer=layer)

    def layer_of(shape: tuple[int, int]) -> Linear:
        format = BY_NAME[kernel.op.details[0]]
        return Linear(WeightMatrix(Shape(backend.stored_shape(format, shape), np.uint8), format, shape))

    for rows in (4, 16, 512):  # a step, one with drafts, and a prefill
        batch = pack([], rows, 4, 1, backend, prefill=rows == 512)
        compile(down, Shape((rows, 17408), np.float32), layer_of((5120, 17408)), batch)
        if rows < 512:
            compile(hidden, Shape((rows, 5120), np.float32), layer_of((17408, 5120)), batch)
    return {}


if __name__ == "__main__":
    os.environ |= {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "RESOURCES")}
    serve(task)
