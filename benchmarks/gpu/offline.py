"""Compiles for an absent card, and reads what comes out. A task is an architecture, then a kernel or a step."""

import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu.cards import absent_device
from benchmarks.gpu.inspection import captured_output, inspect_kernels
from benchmarks.gpu.steps import Shape, Steps, abstract_matrix
from jinfer.ops.backend import PALLAS, Backend, target_of
from jinfer.ops.batch import Batch, pack
from jinfer.ops.embed import embed
from jinfer.ops.gpu.catalogue import Kernel
from jinfer.ops.gpu.isolation import Result, serve
from jinfer.ops.linear import add_projection
from jinfer.ops.matrix import Dense
from jinfer.ops.trials import trial
from jinfer.weights.formats import BY_NAME

device_for = functools.cache(absent_device)


def task(name: str) -> Result:
    architecture, rest = name.split(maxsplit=1)
    device = device_for(architecture)
    backend = Backend(PALLAS, 1, target_of(device))

    def compile(function: Callable[..., Any], *arguments: Any, donate: tuple[int, ...] = ()) -> Any:
        sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("card",)), jax.P())
        shapes = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=sharding), arguments)
        with jax.default_device(device):  # which is where Mosaic looks for the architecture
            return jax.jit(function, donate_argnums=donate).lower(*shapes).compile()

    with captured_output() as output, tempfile.TemporaryDirectory() as folder:
        if rest.startswith("27B"):
            result = Steps(compile, backend, Path(folder), *rest.removeprefix("27B ").rsplit(maxsplit=1)).check()
        else:
            result = compile_kernel(compile, backend, Kernel.named(rest))
        return inspect_kernels(output(), architecture) | result


def compile_kernel(compile: Callable[..., Any], backend: Backend, kernel: Kernel) -> Result:
    if kernel.operation != "matmul":
        function, arguments = trial(kernel, backend)
        every = kernel.operation != "attention" or kernel.details[0] == "64"  # its variants differ little
        compile(lambda *arguments: function(*arguments)[: None if every else 1], *arguments)
        return {}

    def down(x: jax.Array, layer: Dense, batch: Batch) -> jax.Array:
        return add_projection(embed(layer.weight, batch.tokens, batch.rows)[:, :5120], x, layer, batch.rows)

    layer = Dense(abstract_matrix(BY_NAME[kernel.details[0]], 5120, 17408))
    compile(down, Shape((512, 17408), np.float32), layer, pack([], 512, 4, 1, backend))
    return {}


if __name__ == "__main__":
    os.environ |= {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "RESOURCES")}
    serve(task)
