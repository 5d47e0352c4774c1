"""Times one operation at the shapes of a real model. A task is a function, its arguments, and tile sizes."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.gpu import sharing
from jinfer.backends.isolation import Result, serve
from jinfer.backends.pallas.backend import PallasBackend
from jinfer.backends.registry import choose_backend
from jinfer.devices import cuda, runtime
from jinfer.devices.devices import free_host_bytes
from jinfer.ops.attention import attend
from jinfer.ops.backend import Backend
from jinfer.ops.batch import Batch, Chunk, pack
from jinfer.ops.delta import DeltaNetState, DeltaRule, delta_net
from jinfer.ops.indexer import choose_groups
from jinfer.ops.kv_cache import kv_cache_shapes, pages_for
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, ExpertWeights, Linear, RMSNorm, WeightMatrix
from jinfer.ops.moe import Experts, add_moe
from jinfer.ops.rope import Rotation
from jinfer.weights.formats import BY_NAME
from tests.blocks import random_blocks

# Interpreted kernels take a small share of each size, which is enough to test this program.
SHRINK = 128 if (BACKEND := choose_backend()).name == "interpret" else 1
ROTATION = (1 << 30) // SHRINK**3  # bytes that a timed program reads, so that no cache holds them
SHAPES = [(17408, 5120), (5120, 17408), (10240, 5120), (5120, 6144)]


def gpu(_: Backend) -> Result:
    """Bandwidth is the better of a sum's and a copy's."""
    device = jax.local_devices()[0]
    free = free_host_bytes() if device.platform == "cpu" else cuda.free_bytes(device)
    x = jnp.ones((2 * ROTATION // 1024, 256), jnp.float32)
    rates = [x.nbytes / seconds(jnp.sum, x), 2 * x.nbytes / seconds(lambda x: x + 1, x)]
    return {
        "name": device.device_kind,
        "capability": getattr(device, "compute_capability", None),
        "free GiB": free / 2**30,
        "GB/s": max(rates) / 1e9,
        "gpus": [each.name for each in runtime.accelerators()],
    }


def few(backend: Backend, name: str, tokens: int = 1) -> Result:
    """With the rounding of the input before each product. The bytes are those of the file."""
    matrices = _matrices(name, backend)
    size = sum(matrix.format.size(matrix.shape[0] * matrix.shape[1]) for matrix in matrices)
    return {"GB/s": size / _time_products(matrices, _batch(backend, [1] * tokens)) / 1e9}


def prefill(backend: Backend, name: str) -> Result:
    def cublas(xs: list[jax.Array], weights: list[jax.Array]) -> list[jax.Array]:
        return [jnp.dot(x, w.T, preferred_element_type=jnp.float32) for x, w in zip(xs, weights, strict=True)]

    matrices = _matrices(name, backend)
    rows = 1024 // SHRINK
    weights = [_normal(*m.shape).astype(jnp.float16) for m in matrices[: len(SHAPES)]]
    flops = 2 * rows / 1e12
    theirs = seconds(cublas, [_normal(rows, w.shape[1]).astype(jnp.float16) for w in weights], weights)
    ours = _time_products(matrices, _batch(backend, [rows]))
    total = sum(matrix.shape[0] * matrix.shape[1] for matrix in matrices)
    return {"TFLOPS": flops * total / ours, "cuBLAS TFLOPS": flops * sum(w.size for w in weights) / theirs}


def attention(backend: Backend, type: str, tokens: int = 1) -> Result:
    def layer(pool: Any, qkv: Any, rotation: Rotation, batch: Batch) -> Any:
        return attend(*qkv, (NO_NORM, NO_NORM), rotation, pool, batch, gated=True)

    depth = 100_000 // SHRINK
    tokens = -(-tokens // SHRINK)
    shapes = kv_cache_shapes(pages_for(depth), 4, 256, (type, type))
    batch = _batch(backend, [tokens], depth - tokens)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    rows = len(batch.tokens)
    pools = [jax.tree.map(lambda x: _normal(*x.shape).astype(x.dtype), shapes) for _ in range(-(-ROTATION // size))]
    qkv = [_normal(rows, heads * 256) for heads in (48, 4, 4)]
    rotation = Rotation(_normal(rows, 2, 32), False)
    taken = _time_layers(layer, pools, qkv, rotation, batch)
    return {"GB/s": size / taken / 1e9} if tokens == 1 else {"TFLOPS": 4 * tokens * depth * 24 * 256 / taken / 1e12}


def sparse(backend: Backend, depth: int, tokens: int = 1) -> Result:
    """At Flash-Next's shape, with choices that are scattered."""

    def choosing(index: Any, qk: Any, rotation: Rotation, batch: Batch) -> Any:
        return choose_groups(*qk, (NO_NORM, NO_NORM), rotation, index, batch, max(32, 2048 // SHRINK))

    def reading(pool: Any, qkv: Any, rotation: Rotation, batch: Batch, chosen: jax.Array) -> Any:
        return attend(*qkv, (NO_NORM, NO_NORM), rotation, pool, batch, gated=True, chosen=chosen)

    depth = depth // SHRINK
    tokens = -(-tokens // SHRINK)
    shapes = kv_cache_shapes(pages_for(depth), 2, 256, ("f16", "f16"), (128, 4))
    pools = [jax.tree.map(lambda x: _normal(*x.shape).astype(x.dtype), shapes) for _ in range(-(-12 // SHRINK))]
    batch = _batch(backend, [tokens], depth - tokens)
    *qkv, q, k = (_normal(len(batch.tokens), width) for width in (48 * 256, 512, 512, 512, 128))
    rotation = Rotation(_normal(len(q), 2, 32), False)
    chosen, _ = jax.jit(choosing)(pools[0].index, (q, k), rotation, batch)
    indexer = _time_layers(choosing, [jax.tree.map(jnp.copy, pool.index) for pool in pools], (q, k), rotation, batch)
    return {"ms a layer": 1e3 * _time_layers(reading, pools, qkv, rotation, batch, chosen), "indexer ms": 1e3 * indexer}


def delta(backend: Backend, tokens: int) -> Result:
    batch = _batch(backend, [-(-tokens // SHRINK)], 1)
    inputs = [_normal(len(batch.tokens), width) for width in (10240, 6144, 48, 48)]
    rule = DeltaRule(_normal(4, 10240), -jnp.ones(48), _normal(48), RMSNorm(_normal(128), 1e-6), 16)
    states = [DeltaNetState(_normal(1, 3, 10240), _normal(1, 48, 128, 128)) for _ in range(-(-48 // SHRINK))]
    taken = _time_layers(
        lambda own, inputs, rule, batch: delta_net(*inputs, rule, own, batch), states, inputs, rule, batch
    )
    return {"ms a layer": 1e3 * taken}


def experts(backend: Backend, tokens: int) -> Result:
    count = max(8, 256 // SHRINK)
    width = max(256, 2048 // SHRINK)
    batch = _batch(backend, [-(-tokens // SHRINK)])
    up = _matrix("Q4_K", count * 512, width, backend)
    down = _matrix("Q5_K", count * width, 512, backend)
    weights = Experts(
        ExpertWeights(up, 512), ExpertWeights(jax.tree.map(jnp.copy, up), 512), ExpertWeights(down, width), 8
    )
    x, *routers = (_normal(len(batch.tokens), size) for size in (width, *[count] * -(-16 // SHRINK)))

    def layers(x: jax.Array, routers: list[jax.Array], weights: Experts, batch: Batch) -> jax.Array:
        for router in routers:
            x = add_moe(x, RMSNorm(jnp.full(width, 0.01), 1e-6), router, weights, x, router[:, :1], batch.rows)
        return x

    return {"ms a layer": 1e3 * seconds(layers, x, routers, weights, batch) / len(routers)}


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    return _median(functools.partial(jax.jit(function), *jax.device_put(arguments)))


def _median(run: Callable[[], Any]) -> float:
    """Of five rounds, each of which dispatches its runs without waiting."""
    rounds = []
    runs = -(-10 // SHRINK)
    jax.block_until_ready(run())
    with sharing.alone():
        for _ in range(1 + -(-5 // SHRINK)):
            start = time.perf_counter()
            for _ in range(runs):
                last = run()
            jax.block_until_ready(last)
            rounds.append((time.perf_counter() - start) / runs)
    return statistics.median(rounds[1:])


def _time_layers(layer: Callable[..., Any], memories: list[Any], *arguments: Any) -> float:
    """Of one layer, which changes its memory in place."""
    program = jax.jit(
        lambda memories, *rest: list(zip(*(layer(m, *rest) for m in memories), strict=True)), donate_argnums=0
    )
    arguments = jax.device_put(arguments)

    def run() -> Any:
        outputs, memories[:] = program(memories, *arguments)
        return outputs

    return _median(run) / len(memories)


def _time_products(matrices: list[WeightMatrix], batch: Batch) -> float:
    def chain(xs: list[jax.Array], matrices: list[WeightMatrix], batch: Batch) -> list[jax.Array]:
        """Each product waits for the last, as in a model."""
        ys = []
        for x, matrix in zip(xs, matrices, strict=True):
            x, ys = jax.lax.optimization_barrier((x, ys))
            ys += project(x, NO_NORM, [Linear(matrix)], batch.rows)
        return ys

    return seconds(chain, [_normal(len(batch.tokens), matrix.shape[1]) for matrix in matrices], matrices, batch)


def _batch(backend: Backend, counts: list[int], position: int = 0) -> Batch:
    pages = np.random.default_rng(0).permutation(pages_for(position + max(counts))).tolist()
    chunks = [Chunk([0] * count, position, pages) for count in counts]
    return pack(chunks, max(4, sum(counts)), max(4, len(counts)), len(pages), backend, prefill=max(counts) > 1)


def _matrices(name: str, backend: Backend) -> list[WeightMatrix]:
    layer = [_matrix(name, rows // SHRINK, columns, backend) for rows, columns in SHAPES]
    return [jax.tree.map(jnp.copy, m) for _ in range(-(-ROTATION // sum(m.data.size for m in layer))) for m in layer]


def _matrix(name: str, rows: int, columns: int, backend: Backend) -> WeightMatrix:
    blocks = np.tile(random_blocks(name, 256, columns), (-(-rows // 256), 1))[:rows]
    return backend.place(blocks.ravel(), BY_NAME[name], (rows, columns))


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape)


def task(name: str) -> Result:
    if not isinstance(BACKEND, PallasBackend):
        raise RuntimeError(f"the Pallas kernels do not run on {jax.local_devices()[0].device_kind}; try --compile-only")
    function, *words = name.split()
    sizes = {key: int(value) for key, value in (word.split("=") for word in words if "=" in word)}
    arguments = [int(word) if word.isdigit() else word for word in words if "=" not in word]
    backend = dataclasses.replace(BACKEND, target=dataclasses.replace(BACKEND.target, **sizes))
    tasks = {f.__name__: f for f in (gpu, few, prefill, attention, sparse, delta, experts)}
    with sharing.shared():
        return tasks[function](backend, *arguments)


if __name__ == "__main__":
    serve(task)
