import gguf
import jax
import numpy as np
import pytest

from jinfer.weights.decode import DECODERS, dequantize
from jinfer.weights.formats import BY_NAME
from tests.blocks import F16_SCALES, random_blocks, set_scales

KNOWN_TO_GGUF = sorted({"F32", "F16"} | {type.name for type in gguf.quants._type_traits})
jitted = jax.jit(dequantize, static_argnums=0)


def decode(name, data):
    return np.asarray(jitted(BY_NAME[name], data))


def assert_same_as_gguf(name, data):
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])
    actual = decode(name, data)
    flushed = (actual == 0) & (np.abs(expected) < np.finfo(np.float32).tiny)
    np.testing.assert_array_equal(actual, np.where(flushed, actual, expected), strict=True)


@pytest.mark.parametrize("name", KNOWN_TO_GGUF)
def test_random_blocks_decode_exactly(name):
    assert_same_as_gguf(name, random_blocks(name, 256, 1024))


@pytest.mark.parametrize("name", [name for name in KNOWN_TO_GGUF if name in F16_SCALES])
def test_denormal_and_huge_scales_decode_exactly(name):
    data = random_blocks(name, 256, 1024)
    rng = np.random.default_rng(1)
    blocks = data.reshape(-1, BY_NAME[name].block_bytes)
    for position in F16_SCALES[name][0]:
        set_scales(blocks, position, rng.choice([0, 2**-24, -3 * 2**-24, 1023 * 2**-24, 65504, -65504], len(blocks)))
    assert_same_as_gguf(name, data)


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4"])
def test_every_one_byte_scale_decodes_exactly(name):
    data = random_blocks(name, 256, 1024)
    data[:, 0] = np.arange(256)
    assert_same_as_gguf(name, data)


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_every_16_bit_float_decodes_exactly(name):
    assert_same_as_gguf(name, np.arange(1 << 16, dtype="<u2").view(np.uint8).reshape(256, 512))


def test_q1_0_is_a_sign_per_bit():
    block = np.array([0x00, 0x38, 0b0000_0110, *[0] * 14, 0b1000_0000], np.uint8)
    assert decode("Q1_0", block).tolist() == [-0.5, 0.5, 0.5, *[-0.5] * 124, 0.5]


def test_q2_0_counts_up_from_minus_one():
    block = np.array([0x00, 0xB8, 0b11_10_01_00, *[0b01_01_01_01] * 14, 0b00_01_01_11], np.uint8)
    assert decode("Q2_0", block).tolist() == [0.5, 0, -0.5, -1, *[0] * 56, -1, 0, 0, 0.5]


@pytest.mark.parametrize("name", [name for name in DECODERS if BY_NAME[name].block_size > 1])
def test_random_blocks_are_of_order_one(name):
    assert 1 < np.abs(decode(name, random_blocks(name, 256, 1024))).max() < 2.01


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_leading_axes_are_kept(name, leading):
    data = jax.ShapeDtypeStruct((*leading, BY_NAME[name].size(512)), np.uint8)
    values = jitted.eval_shape(BY_NAME[name], data)
    assert (values.shape, values.dtype, values.weak_type) == ((*leading, 512), np.float32, False)


def test_rows_must_be_whole_blocks():
    with pytest.raises(ValueError, match="17 bytes are not whole Q8_0 blocks"):
        decode("Q8_0", np.zeros((2, 17), np.uint8))
