"""Compiles for an absent card, and reads what comes out. A task is an architecture, then a kernel or a step."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import synthetic
from benchmarks.gpu.cards import absent_device
from benchmarks.gpu.inspection import captured_output, inspect_kernels, largest_made, require
from jinfer.models.architectures import ARCHITECTURES, config_of
from jinfer.models.decoder import Cache, Params, trunk
from jinfer.models.source import Source
from jinfer.ops.backend import PALLAS, Backend, target_of
from jinfer.ops.batch import Batch, pack
from jinfer.ops.embed import embed
from jinfer.ops.gpu.catalogue import Kernel
from jinfer.ops.gpu.isolation import Result, serve
from jinfer.ops.linear import add_projection
from jinfer.ops.matrix import Dense, Matrix
from jinfer.ops.trials import trial
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.placement.devices import Device
from jinfer.placement.plan import MIB, make_plan
from jinfer.weights.formats import BY_NAME, Format
from jinfer.weights.header import read_header
from pallas_kernels.tiling import tiled_shape

Shape = jax.ShapeDtypeStruct
CONTEXT = 196_608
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

    with captured_output() as output:
        if rest.startswith("27B"):
            result = compile_step(compile, backend, *rest.split()[1:])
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


def compile_step(compile: Callable[..., Any], backend: Backend, kind: str, mix: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write_hollow(path := Path(folder) / "27B.gguf", "27B", mix)
        header = read_header(path)
        config = config_of(header)
        params = ARCHITECTURES[config.architecture].load_params(AbstractSource(header, config, backend), ModelOptions())
    plan = make_plan(header, Device("card", False, 1 << 37, 1 << 37, backend.target), EngineOptions(ctx_size=CONTEXT))
    cache, prefill = plan.cache_shapes(), kind == "prefill"
    batch = pack([], plan.step_tokens if prefill else plan.parallel, plan.parallel, plan.pages, backend, prefill)

    def step(params: Params, cache: Cache, batch: Batch) -> tuple[jax.Array, Cache]:
        trace, cache = trunk(params, cache, batch)
        return params.head(trace.hidden[: plan.parallel], dataclasses.replace(batch.rows, decoding=None)), cache

    compiled = compile(step, params, cache, batch, donate=(1,))
    memory, held = compiled.memory_analysis(), _bytes(params)
    file_bytes = sum(tensor.nbytes for tensor in header.tensors.values())
    require(held <= 1.05 * file_bytes, f"the weights take {held / file_bytes:.3f} times the file's bytes")
    require(held <= plan.weight_bytes + _bytes(params.rope), "the weights take more than planned")
    require(memory.alias_size_in_bytes >= _bytes(cache), "a pool is not updated in place")
    require(
        memory.temp_size_in_bytes <= plan.parts["working memory"],
        f"{memory.temp_size_in_bytes} bytes of temporaries are over the plan",
    )
    # The smallest matrix of any size is the keys': 1024 rows.
    largest = largest_made(compiled.as_text())
    limit = min(map(_bytes, jax.tree.leaves(cache.pools))) if prefill else 1024 * config.width
    require(largest < limit, f"XLA makes or copies an array of {largest:,} bytes")
    temporaries = memory.temp_size_in_bytes / MIB
    others = memory.temp_size_in_bytes - 4 * plan.parallel * backend.target.attention_warps * 6 * (256 + 2)
    require(prefill or others < 1024 * config.width // 4, f"temporaries but attention's take {others:,} bytes")
    return {
        "temporaries MiB": temporaries,
        "largest XLA array MiB": largest / MIB,
        "weights to file": held / file_bytes,
    }


class AbstractSource(Source):
    def place(self, data: np.ndarray, format: Format, shape: tuple[int, int], offset: int) -> Matrix:
        return abstract_matrix(format, *shape)


def abstract_matrix(format: Format, rows: int, columns: int) -> Matrix:
    return Matrix(Shape(tiled_shape(format.name, rows, columns), np.uint8), format, (rows, columns))


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


if __name__ == "__main__":
    os.environ |= {f"MOSAIC_GPU_DUMP_{what}": "1" for what in ("PTX", "PTXAS", "RESOURCES")}
    serve(task)
