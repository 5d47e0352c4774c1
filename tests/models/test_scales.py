"""NVFP4 with `.scale` tensors, as llama.cpp's converter writes it."""

import gguf
import numpy as np
import pytest

import jinfer
from jinfer.backends import cpu
from jinfer.backends.pallas.catalogue import kernels_for
from jinfer.models.tensors import SCALED_TYPE
from jinfer.ops.op_spec import matmul
from jinfer.weights.formats import BY_NAME
from tests.blocks import random_blocks
from tests.edit import decoded, edited
from tests.hub.support import refusal
from tests.models.test_logits import TOKENS, logits_of

NVFP4 = gguf.GGMLQuantizationType.NVFP4


@pytest.fixture(scope="module")
def files(tiny_file, tmp_path_factory):
    """An MoE with scaled NVFP4 in its last layer and its head, and the same weights in F32."""
    source = tiny_file("qwen35moe-wide")
    rng = np.random.default_rng(0)
    scaled = {}
    plain = {}
    for name, values in decoded(source).items():
        if name.startswith(("blk.3.", "output.")) and values.ndim > 1 and "gate_inp" not in name:
            rows = values.size // values.shape[-1]
            blocks = random_blocks("NVFP4", rows, values.shape[-1]).reshape(*values.shape[:-1], -1)
            unscaled = gguf.dequantize(blocks, NVFP4)
            scale = np.float32(rng.uniform(0.5, 1.5, values.shape[:-2] or 1) * values.std() / unscaled.std())
            stem = name.removesuffix(".weight")
            scaled |= {name: (blocks, NVFP4), f"{stem}.scale": scale, f"{stem}.input_scale": 3 * scale}
            plain[name] = (unscaled.T * scale).T
    folder = tmp_path_factory.mktemp("scales")
    return edited(source, folder / "scaled.gguf", tensors=scaled), edited(source, folder / "plain.gguf", tensors=plain)


def test_it_gives_the_logits_of_its_weights_in_f32(files):
    scaled, plain = files
    expected = logits_of(plain)
    np.testing.assert_allclose(logits_of(scaled), expected, rtol=0, atol=1e-3)
    options = {"cache_type_k": "f32", "cache_type_v": "f32", "spec_type": "none", "warmup": False}
    with jinfer.LLM(scaled, device="CPU0,CPU1", split_mode="tensor", **options) as llm:
        np.testing.assert_allclose(llm.logits(TOKENS), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("blk.3.ffn_up_exps.scale", [1, 2, 3], "one for each expert"),
        ("output.scale", [np.nan], "not finite"),
        ("blk.0.ssm_out.scale", [2], "has no place"),
    ],
)
def test_a_scale_that_cannot_be_applied_is_refused(files, tmp_path, name, values, cause):
    message = refusal(jinfer.load, edited(files[0], tmp_path / "bad.gguf", tensors={name: np.float32(values)}))
    assert name in message and cause in message


def test_the_scaled_type_has_no_kernel_that_would_leave_the_scales_out():
    format = BY_NAME[SCALED_TYPE]
    assert not cpu.has_format(format.id) and not kernels_for(matmul(format))
