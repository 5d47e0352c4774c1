"""Matrix products and look-ups, against NumPy on the `gguf` package's decoding."""

import dataclasses

import gguf
import jax
import numpy as np
import pytest

from jinfer.backends.base import ReferenceBackend
from jinfer.ops.batch import BatchRows
from jinfer.ops.embed import embed
from jinfer.ops.linear import add_projection, project, project_gated
from jinfer.ops.matrix import NO_NORM, Linear, RMSNorm, WeightMatrix
from jinfer.ops.op_spec import matmul
from jinfer.weights.decode import dequantize
from jinfer.weights.formats import BY_NAME
from tests.blocks import F16_SCALES, random_blocks, set_scales
from tests.levels import is_pallas, placed

QUANTIZED = [
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_0", "Q1_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("MXFP4", "IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M"),
]
FORMATS = ["F32", "F16", "BF16", *QUANTIZED]
# One shape for the tests of every format, so that they share their programs. No tile divides it.
ROWS = 269
COLUMNS = 768
TOKENS = 27
OFFSET = 32


def decoded(name, blocks):
    if name in ("Q1_0", "Q2_0"):  # which `gguf` cannot decode
        return np.asarray(jax.jit(dequantize, static_argnums=0)(BY_NAME[name], blocks), np.float64)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).astype(np.float64)


def holding(name, blocks, inputs, offset=0):
    """Returns the matrix with these rows of blocks, and its values."""
    data = np.concatenate([np.zeros(offset, np.uint8), blocks.ravel()])
    return WeightMatrix(jax.device_put(data), BY_NAME[name], (len(blocks), inputs), offset), decoded(name, blocks)


def matrix(name, outputs, inputs, seed=0, offset=0):
    return holding(name, random_blocks(name, outputs, inputs, seed), inputs, offset)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def whole_bytes(tokens, columns):
    """Makes inputs that 8 bits hold exactly, with another scale in each group, so that rounding hides no error."""
    rng = np.random.default_rng(2)
    codes = rng.integers(-127, 128, (tokens, columns // 32, 32))
    codes[..., 5] = rng.choice([-127, 127], codes.shape[:2])
    return (codes * rng.uniform(0.001, 0.02, (*codes.shape[:2], 1))).reshape(tokens, columns).astype(np.float32)


def rows_of(count, backend, decoding=None):
    """On a GPU all rows decode, or only so many, of up to four."""
    kinds = (np.int32(decoding), 4) if is_pallas(backend) and decoding is not None else ()
    return BatchRows(np.int32(count), backend, *kinds)


def product(x, weight, backend, count=None, decoding=None):
    count = len(x) if count is None else count
    layers = placed([Linear(weight)], backend)
    return np.asarray(jax.jit(project)(x, NO_NORM, layers, rows_of(count, backend, decoding))[0])[:count]


def assert_close(actual, expected, share):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def test_the_named_formats_have_kernels(native):
    assert all(native.supports(matmul(BY_NAME[name])) for name in FORMATS)


@pytest.mark.parametrize("name", FORMATS)
def test_product(backend, name):
    weight, values = matrix(name, ROWS, COLUMNS, offset=OFFSET)
    x = whole_bytes(TOKENS, COLUMNS)
    for count in (1, 19):
        assert_close(product(x, weight, backend, count), x[:count] @ values.T, 5e-6)
    if is_pallas(backend):
        beside = product(x, weight, backend, decoding=3)
        assert_close(beside, x @ values.T, 1e-3)  # a prefill multiplies floats in F16
        np.testing.assert_array_equal(beside[:3], product(x[:3], weight, backend))
        same = TOKENS if name in QUANTIZED else 3
        np.testing.assert_array_equal(beside[:same], product(x, weight, backend, same))


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_in_every_tile_and_on_every_thread(exact, name):
    weight, _ = matrix(name, ROWS, COLUMNS, offset=OFFSET)
    # On the CPU, 100 are enough for wide bands to be unpacked; fewer take narrow ones, and the fewest neither.
    x, counts = (normal(TOKENS, COLUMNS), (1, 6)) if is_pallas(exact) else (normal(100, COLUMNS), range(1, 20))
    together = product(x, weight, exact)
    for count in counts:
        np.testing.assert_array_equal(product(np.roll(x, -7, 0), weight, exact, count), together[7 : 7 + count])
    np.testing.assert_array_equal(product(x, weight, dataclasses.replace(exact, threads=46)), together)


@pytest.mark.parametrize("name", ["Q8_0", "Q5_K"])
def test_long_rows_have_the_same_bits_whole_and_in_bands(native, name):
    weight, _ = matrix(name, 40, 13 * 1024)
    x = normal(513, 13 * 1024)
    whole = product(x, weight, native)
    for count in (1, 96, 512):
        np.testing.assert_array_equal(product(x, weight, native, count), whole[:count])


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_largest_codes_do_not_saturate(exact, name):
    """Row n has the byte n everywhere but in its scales."""
    format = BY_NAME[name]
    blocks = np.arange(ROWS).astype(np.uint8).repeat(format.size(COLUMNS)).reshape(-1, format.block_bytes)
    if name == "MXFP4":
        blocks[:, 0] = 120
    else:
        for position in F16_SCALES[name][0]:
            set_scales(blocks, position, np.full(len(blocks), 0.01))
    weight, values = holding(name, blocks.reshape(ROWS, -1), COLUMNS, OFFSET)
    x = np.resize(np.float32([1, -1]), (TOKENS, 1)).repeat(COLUMNS, axis=1)
    for count in (2, 19):
        assert_close(product(x, weight, exact, count), x[:count] @ values.T, 1e-5)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
def test_floats_of_any_width(backend, name):
    weight, values = matrix(name, 5, 45)
    x = normal(14, 45)
    for count in (2, 14):
        assert_close(product(x, weight, backend, count), x[:count] @ values.T, 5e-6)
    np.testing.assert_array_equal(
        jax.jit(embed)(placed(weight, backend), np.int32([4, 0]), rows_of(2, backend)), values[[4, 0]]
    )


@pytest.mark.parametrize("tokens", [2, 15])
@pytest.mark.parametrize("names", [("F32", "F16", "F32"), ("Q4_K", "Q6_K", "Q8_0"), ("Q4_0", "Q4_0", "TQ2_0")])
def test_norms_biases_gates_and_residuals_with_mixed_formats(backend, names, tokens):
    x = 3 * normal(tokens, 256)
    norm = RMSNorm(normal(256, seed=3), 1e-5)
    rows = rows_of(tokens, backend, None if tokens < 4 else 1)
    normed = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-5) * norm.weight
    pairs = [matrix(name, size, 256, seed) for seed, (name, size) in enumerate(zip(names, (70, 70, 33), strict=True))]
    layers = [Linear(weight, normal(weight.shape[0], seed=seed)) for seed, (weight, _) in enumerate(pairs)]
    a, b, c = (normed @ values.T + layer.bias for (_, values), layer in zip(pairs, layers, strict=True))
    float_share = 1e-3 if is_pallas(backend) else 1e-5
    share = float_share if names[0] == "F32" else 0.03
    layers = placed(layers, backend)

    for actual, expected in zip(jax.jit(project)(x, norm, layers, rows), (a, b, c), strict=True):
        assert_close(actual, expected, share)
    assert_close(jax.jit(project_gated)(x, norm, *layers[:2], rows), a / (1 + np.exp(-a)) * b, share)
    residual = 10 * normal(tokens, 33, seed=4)
    assert_close(jax.jit(add_projection)(residual, normed.astype(np.float32), layers[2], rows), residual + c, share)


@pytest.mark.parametrize(("tokens", "count"), [(1, 1), (4, 3), (12, 9)])
def test_a_result_for_the_next_layer_gives_the_same_bits(exact, tokens, count):
    if is_pallas(exact):
        exact = dataclasses.replace(exact, target=dataclasses.replace(exact.target, least_quantized_rows=0))
    shapes = ("Q4_K", 128, 1024), ("Q6_K", 128, 1024), ("Q8_0", 20, 128)
    layers = placed([Linear(matrix(*shape)[0], normal(shape[1])) for shape in shapes], exact)

    def both_ways(x, gate, up, down, rows):
        results = [project_gated(x, NO_NORM, gate, up, rows, next_layer) for next_layer in (None, down)]
        assert isinstance(results[1], jax.Array) != is_pallas(exact)
        return [project(hidden, NO_NORM, [down], rows)[0][:count] for hidden in results]

    plain, fused = jax.jit(both_ways)(normal(tokens, 1024), *layers, rows_of(count, exact))
    assert np.isfinite(plain).all()
    np.testing.assert_array_equal(fused, plain)


@pytest.mark.parametrize("name", ["F16", "Q8_0"])
def test_a_nan_reaches_its_own_row_and_no_other(backend, name):
    x = normal(9, 64)
    x[3, 40] = np.nan
    for decoding in (None, 0):
        broken = np.isnan(product(x, matrix(name, 20, 64)[0], backend, decoding=decoding))
        assert broken[3].all() and broken.sum() == 20


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_inputs_beyond_the_range_of_f16(backend, size):
    weight, values = matrix("Q8_0", 20, 320)
    x = size * whole_bytes(70, 320)
    assert_close(product(x, weight, backend, decoding=1), x @ values.T, 1e-3)


@pytest.mark.parametrize("name", FORMATS)
def test_embed(backend, name):
    table, values = matrix(name, 11, 512, offset=32)
    rows = np.asarray(jax.jit(embed)(placed(table, backend), np.int32([10, 0, 3, 11, -1]), rows_of(5, backend)))
    assert_close(rows[:3], values[[10, 0, 3]], 1e-6)
    assert np.isnan(rows[3:]).all()


def test_the_reference_decodes_a_large_matrix_in_bands():
    weight, values = matrix("Q8_0", 4500, 512)
    x = normal(3, 512)
    assert_close(product(x, weight, ReferenceBackend()), x @ values.T, 5e-6)
