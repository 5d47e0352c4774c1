"""Products of matrices in bursts. A weak supply or an unstable clock shows when the load comes and goes."""

import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np

from jinfer.doctor.verdicts import WrongDataError
from jinfer.ops.backend import Backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, place_matrix
from jinfer.weights.formats import BY_NAME

_SUMS = {"float32": "float32", "float16": "float32", "bfloat16": "float32", "int8": "int32"}  # by the factors' type
# Each type holds whole numbers up to this, and 4,096 products of them sum to less than 2**24. So every order of
# summing gives the same, known result, and a healthy device cannot be accused of its rounding.
_LARGEST = 63
_LONGEST_BURST = 0.4  # seconds
_QUEUED = 8  # products, so that the device never waits for the host
_TOKENS, _DECODING, _TOLERANCE = 64, 4, 0.04  # the kernels round their input to 8 bits, which costs about 1%

Load = tuple[Callable[[], jax.Array], jax.Array]  # a product, and what it must give


def check_products(device: Any, size: int, seconds: float) -> str:
    a, b = np.random.default_rng().integers(-_LARGEST, _LARGEST + 1, (2, size, size)).astype(np.float32)
    exact, loads = a @ b, {}
    for type, sums in _SUMS.items():
        x, y, wanted = jax.device_put((a.astype(type), b.astype(type), exact.astype(sums)), device)
        loads[type] = functools.partial(multiply, x, y), wanted
    return f"{_in_bursts(loads, seconds):,} products of {size} x {size} in {', '.join(loads)}"


def check_kernels(device: Any, backend: Backend, size: int, seconds: float) -> str:
    """Our own product with a quantized matrix must be near NumPy's, and have the same bits every time."""
    rng, type = np.random.default_rng(), gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(rng.standard_normal((size, size), np.float32), type)
    x = rng.standard_normal((_TOKENS, size), np.float32)
    layer = Linear(place_matrix(blocks.ravel(), BY_NAME[type.name], (size, size), backend, device=device))
    rows = BatchRows(np.array(_TOKENS, np.int32), backend, np.array(_DECODING, np.int32), _DECODING)
    product = functools.partial(multiply_quantized, *jax.device_put((x, layer, rows), device))

    first, wanted = product(), x @ gguf.dequantize(blocks, type).T
    distance = (np.linalg.norm(np.asarray(first) - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()
    if not distance <= _TOLERANCE:
        raise WrongDataError(f"with the {backend.kernels} kernels, a row is {distance:.2g} of its length from NumPy's")
    count = _in_bursts({backend.kernels: (product, first)}, seconds)
    return f"{count:,} equal products by the {backend.kernels} kernels, within {distance:.1%} of NumPy's"


@jax.jit
def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision="highest", preferred_element_type=_SUMS[a.dtype.name])


@jax.jit
def multiply_quantized(x: jax.Array, layer: Linear, rows: BatchRows) -> jax.Array:
    return project(x, NO_NORM, [layer], rows)[0]


def _in_bursts(loads: Mapping[str, Load], seconds: float) -> int:
    """Runs each load at least once, with rests between them, and counts the products."""
    end, done = time.monotonic() + seconds, 0
    for bursts, (name, load) in enumerate(itertools.cycle(loads.items()), 1):
        length = random.uniform(0, min(_LONGEST_BURST, seconds / len(loads)))
        for wrong in _burst(load, length):
            done += 1
            if wrong:
                raise WrongDataError(f"{wrong:,} of {load[1].size:,} values are wrong in product {done:,} ({name})")
        if bursts >= len(loads) and time.monotonic() >= end:
            break
        time.sleep(length / 2)
    return done


def _burst(load: Load, seconds: float) -> Iterator[int]:
    """Each product's count of wrong values. Each is a call of its own, so XLA cannot reuse a result."""
    (product, wanted), end = load, time.monotonic() + seconds
    queue = [_count_unequal(product(), wanted)]
    while time.monotonic() < end:
        queue.append(_count_unequal(product(), wanted))
        if len(queue) > _QUEUED:
            yield int(queue.pop(0))
    yield from map(int, queue)


@jax.jit
def _count_unequal(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a != b).sum()
