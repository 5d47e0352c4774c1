"""Runs checked matrix products in bursts. A weak power supply or an unstable clock shows when the load changes."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from jinfer.doctor.verdicts import WrongDataError
from jinfer.ops.backend import Backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear
from jinfer.weights.formats import BY_NAME

_ACCUMULATORS = {"float32": "float32", "float16": "float32", "bfloat16": "float32", "int8": "int32"}
# Each type holds whole numbers up to this, and 4,096 products of them sum to less than 2**24. So every order of
# summing gives the same, known result, and a healthy device cannot be accused of its rounding.
_LARGEST = 63
_MAX_BURST_SECONDS = 0.4
_QUEUED = 8  # So many products are in flight, so that the device never waits for the host.
_TOKENS = 64
_DECODING = 4
_TOLERANCE = 0.04  # The kernels round their input to 8 bits, which costs about 1%.


class Workload(NamedTuple):
    product: Callable[[], jax.Array]
    expected: jax.Array


def check_products(device: Any, size: int, seconds: float) -> str:
    """Checks XLA's products of square matrices in each type against the exact result, and returns a summary."""
    a, b = np.random.default_rng().integers(-_LARGEST, _LARGEST + 1, (2, size, size)).astype(np.float32)
    exact = a @ b
    workloads = {}
    for dtype, accumulator in _ACCUMULATORS.items():
        x, y, expected = jax.device_put((a.astype(dtype), b.astype(dtype), exact.astype(accumulator)), device)
        workloads[dtype] = Workload(functools.partial(multiply, x, y), expected)
    return f"{_in_bursts(workloads, seconds):,} products of {size} x {size} in {', '.join(workloads)}"


def check_kernels(device: Any, backend: Backend, size: int, seconds: float) -> str:
    """Checks that jinfer's product with a quantized matrix is near NumPy's, and has the same bits every time."""
    rng = np.random.default_rng()
    type = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(rng.standard_normal((size, size), np.float32), type)
    x = rng.standard_normal((_TOKENS, size), np.float32)
    layer = Linear(backend.place(blocks.ravel(), BY_NAME[type.name], (size, size), device=device))
    rows = BatchRows(np.array(_TOKENS, np.int32), backend, np.array(_DECODING, np.int32), _DECODING)
    product = functools.partial(multiply_quantized, *jax.device_put((x, layer, rows), device))

    first = product()
    expected = x @ gguf.dequantize(blocks, type).T
    distance = (np.linalg.norm(np.asarray(first) - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    if not distance <= _TOLERANCE:
        raise WrongDataError(f"with the {backend.name} kernels, a row is {distance:.2g} of its length from NumPy's")
    count = _in_bursts({backend.name: Workload(product, first)}, seconds)
    return f"{count:,} equal products by the {backend.name} kernels, within {distance:.1%} of NumPy's"


@jax.jit
def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision="highest", preferred_element_type=_ACCUMULATORS[a.dtype.name])


@jax.jit
def multiply_quantized(x: jax.Array, layer: Linear, rows: BatchRows) -> jax.Array:
    return project(x, NO_NORM, [layer], rows)[0]


def _in_bursts(workloads: Mapping[str, Workload], seconds: float) -> int:
    """Runs each workload at least once, with rests between them, and returns the number of products."""
    end = time.monotonic() + seconds
    done = 0
    for bursts, (name, workload) in enumerate(itertools.cycle(workloads.items()), 1):
        length = random.uniform(0, min(_MAX_BURST_SECONDS, seconds / len(workloads)))
        for wrong in _burst(workload, length):
            done += 1
            if wrong:
                total = workload.expected.size
                raise WrongDataError(f"{wrong:,} of {total:,} values are wrong in product {done:,} ({name})")
        if bursts >= len(workloads) and time.monotonic() >= end:
            break
        time.sleep(length / 2)
    return done


def _burst(workload: Workload, seconds: float) -> Iterator[int]:
    """Yields each product's count of wrong values. Each is a call of its own, so XLA cannot reuse a result."""
    product, expected = workload
    end = time.monotonic() + seconds
    queue = [_count_unequal(product(), expected)]
    while time.monotonic() < end:
        queue.append(_count_unequal(product(), expected))
        if len(queue) > _QUEUED:
            yield int(queue.pop(0))
    yield from map(int, queue)


@jax.jit
def _count_unequal(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a != b).sum()
