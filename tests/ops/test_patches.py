"""The ops of the vision encoder, against NumPy in F64."""

import dataclasses
import math

import gguf
import jax
import numpy as np
import pytest

from jinfer.ops import patches
from jinfer.ops.batch import BatchRows
from jinfer.ops.matrix import Linear
from jinfer.ops.patches import Gelu, LayerNorm, vision_attention, vision_linear
from jinfer.weights.formats import BY_NAME
from tests.levels import is_pallas

# No tile or block divides either.
LENGTH = 150
COUNT = 133


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(patches, "BAND_ROWS", 25)
    monkeypatch.setattr(patches, "BLOCK_ROWS", 64)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def padded(x, length=LENGTH):
    return np.concatenate([x, np.full((length - len(x), *x.shape[1:]), np.nan, np.float32)])


def rows_on(backend, count=COUNT):
    return BatchRows(np.int32(count), backend, np.int32(0), most_decoding=1)


def layer(type, outputs, inputs, backend):
    kind = gguf.GGMLQuantizationType[type]
    bias = normal(outputs, seed=1)
    blocks = gguf.quantize(normal(outputs, inputs, seed=outputs) / np.float32(math.sqrt(inputs)), kind)
    matrix = backend.place(blocks.view(np.uint8).ravel(), BY_NAME[type], (outputs, inputs))
    return Linear(matrix, bias), lambda x: x @ gguf.dequantize(blocks, kind).astype(np.float64).T + bias


def distance(found, wanted):
    return (np.linalg.norm(np.asarray(found)[: len(wanted)] - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


def test_layer_norm_then_products(backend):
    x = 3 + normal(COUNT, 160)
    weight = 1 + normal(40, seed=1) / 4
    bias = normal(40, seed=2)
    runs = x.reshape(COUNT, 4, 40).astype(np.float64)
    runs = (runs - runs.mean(2, keepdims=True)) / np.sqrt(runs.var(2, keepdims=True) + 0.1) * weight + bias
    layers, products = zip(layer("F32", 37, 160, backend), layer("Q8_0", 70, 160, backend), strict=True)
    found = jax.jit(vision_linear)(padded(x), LayerNorm(weight, bias, 0.1), layers, rows_on(backend))
    for ours, product, tolerance in zip(found, products, (1e-6, 0.01), strict=True):
        assert distance(ours, product(runs.reshape(x.shape))) < tolerance


@pytest.mark.parametrize("exact", [False, True])
def test_gelu_then_a_product_and_the_residual(backend, exact):
    x = 2 * normal(COUNT, 44).astype(np.float64)
    residual = normal(COUNT, 37, seed=2)
    x[0, :2] = -100, 100
    curve = np.vectorize(math.erf)(x / 2**0.5) if exact else np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))
    dense, product = layer("F32", 37, 44, backend)
    (found,) = jax.jit(vision_linear)(padded(np.float32(x)), Gelu(exact), [dense], rows_on(backend), padded(residual))
    assert distance(found, residual + product(x * (1 + curve) / 2)) < 1e-6


@pytest.mark.parametrize("type", ["F16", "BF16"])
def test_sixteen_bit_matrices_lose_little_and_never_overflow(backend, type):
    dense, product = layer(type, 37, 599, backend)
    x = normal(COUNT, 599)
    residual = normal(COUNT, 37, seed=2)
    x[:37] = product(np.eye(599)).T - dense.bias[:, None]  # parallel to a row of the matrix, for the largest sums
    x[40] = 0
    x[41] = 1e12 * x[41]
    x[42] = np.eye(599)[598]
    x[43, 300] = 1000
    x[-1, 7] = np.nan
    (found,) = jax.jit(vision_linear)(padded(x), None, [dense], rows_on(backend), padded(residual))
    assert distance(found, (residual + product(x))[:-1]) < (1e-3 if is_pallas(backend) else 3e-4)
    assert not np.isfinite(found[COUNT - 1]).any()


def attended(backend, size, rotates, length=LENGTH, count=COUNT):
    q, k, v = 1.5 * normal(3, count, 2, size)
    angles = 3 * normal(count, 1, size // 2, seed=1) * rotates
    table = padded(np.concatenate([np.cos(angles), np.sin(angles)], axis=1), length) if rotates else None
    inputs = [padded(x.reshape(count, -1), length) for x in (q, k, v)]
    found = jax.jit(vision_attention, static_argnums=3)(*inputs, 2, table, rows_on(backend, count))
    q, k = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * np.float64(angles)) for x in (q, k))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k.conj()).real / math.sqrt(size))
    wanted = np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), v)
    return np.asarray(found)[:count], wanted.reshape(count, -1)


@pytest.mark.parametrize(("size", "rotates"), [(72, True), (22, False)])
def test_every_patch_sees_all_and_no_padding(backend, size, rotates):
    for count in (COUNT, 1, LENGTH):
        tolerance = 3e-3 if is_pallas(backend) else 3e-6
        assert distance(*attended(backend, size, rotates, count=count)) < tolerance


def test_neither_threads_nor_the_bucket_change_a_bit(native):
    alone, _ = attended(dataclasses.replace(native, threads=1), 64, True, length=COUNT)
    np.testing.assert_array_equal(attended(native, 64, True)[0], alone)
    x = normal(COUNT, 300)
    dense, _ = layer("F16", 70, 300, native)
    (few,) = jax.jit(vision_linear)(x[70:75], Gelu(), [dense], rows_on(dataclasses.replace(native, threads=1), 5))
    np.testing.assert_array_equal(jax.jit(vision_linear)(x, Gelu(), [dense], rows_on(native))[0][70:75], few)
