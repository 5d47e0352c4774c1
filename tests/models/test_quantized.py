"""Files from llama-quantize: the kernels come as close to the decoded weights' logits as llama.cpp does."""

import gguf
import jax
import numpy as np
import pytest

import jinfer
from tests import tiny
from tests.edit import edited

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 256, 96)
TYPES = "F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS"
TYPES += " IQ1_S IQ1_M MXFP4 Q1_0 TQ1_0 TQ2_0"


@pytest.fixture(scope="module")
def tools(llama_cpp, tiny_file, tmp_path_factory):
    """A folder with a model and its importance matrix."""
    folder = tmp_path_factory.mktemp("tools")
    # With every expert in use, rounding cannot send a token elsewhere, which would swamp the errors to be compared.
    every_expert = {"qwen35moe.expert_used_count": tiny.MODELS["qwen35moe-wide"]["num_experts"]}
    edited(tiny_file("qwen35moe-wide"), folder / "f32.gguf", every_expert)
    (folder / "text").write_text("".join(map(chr, np.random.default_rng(1).integers(32, 127, 600))))
    llama_cpp("llama-imatrix", "-m", folder / "f32.gguf", "-f", folder / "text", "-c", 128, "-o", folder / "i.gguf")
    return folder


def decoded_tensor(tensor):
    if tensor.tensor_type.name != "Q1_0":
        return gguf.dequantize(tensor.data, tensor.tensor_type)
    blocks = tensor.data.reshape(*tensor.data.shape[:-1], -1, 18)  # the `gguf` package lacks this one
    signs = np.unpackbits(blocks[..., 2:], axis=-1, bitorder="little") * np.float32(2) - 1
    return (blocks[..., :2].copy().view(np.float16) * signs).reshape(*tensor.data.shape[:-1], -1)


def logits_of(path):
    model = jinfer.load(path)
    return np.asarray(jax.jit(model.apply)(model.params, TOKENS))


@pytest.mark.parametrize("type", TYPES.split())
def test_as_close_as_llama_cpp(llama_cpp, llama_cpp_logits, tools, tmp_path, type):
    path = tmp_path / "quantized.gguf"
    recipe = {"MXFP4": "MXFP4_MOE", "IQ2_S": "IQ2_M"}.get(type, type)
    llama_cpp("llama-quantize", "--imatrix", tools / "i.gguf", tools / "f32.gguf", path, recipe)
    tensors = gguf.GGUFReader(path).tensors
    assert type in {tensor.tensor_type.name for tensor in tensors}
    exact = logits_of(edited(path, tmp_path / "decoded.gguf", tensors={t.name: decoded_tensor(t) for t in tensors}))

    theirs, ours = (
        np.median(np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1))
        for logits in (llama_cpp_logits(path, TOKENS), logits_of(path))
    )
    print(f"{type}: jinfer {ours:.4f}, llama.cpp {theirs:.4f}")
    assert ours < 1.25 * theirs < 0.25
