import dataclasses
import re

import gguf
import numpy as np
import psutil
import pytest

import jinfer
from jinfer.backends import selection
from jinfer.backends.pallas import self_check
from jinfer.backends.pallas.backend import PallasBackend
from jinfer.models.arch.registry import model_spec
from jinfer.models.config import read_config
from jinfer.weights.header import read_header
from pallas_kernels.target import Target
from tests.edit import edited


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "unknown architecture 'mamba'; jinfer knows llama, qwen2"),
        ({"metadata": {"llama.block_count": None}}, "lacks 'llama.block_count'"),
        ({"metadata": {"llama.block_count": 4000}}, "'blk.2.attn_norm.weight' is missing"),
        ({"metadata": {"llama.block_count": 1}}, "'blk.1.* has no place in the llama architecture"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count is 0"),
        ({"metadata": {"llama.attention.head_count_kv": 7}}, "cannot share 7 KV heads"),
        ({"metadata": {"llama.embedding_length": "wide"}}, "should be of type int"),
        ({"metadata": {"llama.rope.dimension_count": 4096}}, "RoPE cannot turn 4096"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "'longrope' is not supported"),
        ({"metadata": {"prism.hadamard.version": 1}}, r"Hadamard transform \(prism.hadamard.version\)"),
        ({"metadata": {"llama.attention.causal": False}}, "llama.attention.causal is False"),
        ({"metadata": {"llama.attention.value_length": 8}}, "value_length is 8, and .* only with 16"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count is 8"),
        ({"metadata": {"llama.rope.section_order": "zyxt"}}, "section_order is 'zyxt'"),
        ({"metadata": {"llama.classifier_free_guidance": True}}, "classifier_free_guidance is True"),
        ({"metadata": {"general.sampling.top_p": 7.0}}, "top_p must be a number from 0 to 1"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "'blk.1.ffn_up.weight' is missing"),
        ({"tensors": {"blk.0.attn_q.weight": np.zeros((3, 5), "f4")}}, r"'blk.0.attn_q.weight' has the shape \[3, 5\]"),
    ],
)
def test_a_wrong_file_is_refused_in_one_line(tiny_file, tmp_path, changes, message):
    path = edited(tiny_file("llama"), tmp_path / "wrong.gguf", **changes)
    with pytest.raises(jinfer.ModelError, match=f"^{re.escape(str(path))}: .*{message}[^\n]*$"):
        jinfer.LLM(path)


@pytest.mark.parametrize("name", ["blk.0.ssm_a", "blk.1.ssm_conv1d.weight", "blk.2.ffn_down_exps.weight"])
def test_a_hybrids_missing_or_misshapen_tensor_is_named(tiny_file, tmp_path, name):
    for tensor, cause in ((None, "is missing"), (np.zeros((2, 7), "f4"), "has the shape")):
        with pytest.raises(jinfer.ModelError, match=f"'{name}' {cause}"):
            jinfer.LLM(edited(tiny_file("qwen35moe"), tmp_path / "wrong.gguf", tensors={name: tensor}))


@pytest.mark.parametrize(
    ("name", "key", "harmless", "refused"),
    [
        ("hybrid", "qwen35.attention.causal", True, False),
        ("streams", "qwen4exp.expert_group_count", 1, 2),
        ("dflash", "dflash.hidden_activation", "silu", "gelu"),
        ("dflash", "dflash.attention.scale", 0.0, 0.9),
        ("dflash", "dflash.attention.value_scale", 1.0, 0.5),
        ("dflash", "dflash.attention.rope_pattern", [1, 1], [1, 0]),
    ],
)
def test_a_key_is_refused_only_if_it_changes_the_mathematics(drafter_file, name, key, harmless, refused):
    header = read_header(drafter_file(name))

    def read(value):
        changed = dataclasses.replace(header, metadata={**header.metadata, key: value})
        return read_config(changed) if name == "dflash" else model_spec(changed).config

    assert read(harmless).layers
    with pytest.raises(jinfer.ModelError, match=f"{key} is "):
        read(refused)


def test_a_type_that_holds_no_weights_is_refused(tiny_file, tmp_path):
    width = jinfer.load(tiny_file("llama")).config.width
    tensors = {"output_norm.weight": (np.ones(width, np.int32), gguf.GGMLQuantizationType.I32)}
    with pytest.raises(jinfer.ModelError, match="has the type I32"):
        jinfer.load(edited(tiny_file("llama"), tmp_path / "wrong.gguf", tensors=tensors))


def test_weights_are_used_from_the_memory_map(tiny_file):
    path = tiny_file("llama", "q8_0")
    model = jinfer.load(path)
    maps = [m.addr.split("-") for m in psutil.Process().memory_maps(grouped=False) if m.path == str(path)]
    for matrix in (model.params.embedding, *(layer.feed_forward.down.weight for layer in model.params.layers)):
        assert any(int(low, 16) <= matrix.data.unsafe_buffer_pointer() < int(high, 16) for low, high in maps)


def test_unknown_kernels_are_refused(tiny_file, monkeypatch):
    monkeypatch.setenv("JINFER_KERNELS", "sse9")
    with pytest.raises(jinfer.RequestError, match=r"'sse9', but this machine runs only .*portable, reference"):
        jinfer.load(tiny_file("llama"))


@pytest.mark.parametrize(
    ("failed", "fallbacks"),
    [("", []), ("tensor-core attention", []), ("tensor-core matmul", []), ("matmul", ["matmul Q8_0"])],
)
def test_the_kernel_that_decodes_stands_in_for_a_failed_tensor_core_kernel(tiny_file, monkeypatch, failed, fallbacks):
    monkeypatch.setattr(self_check, "prove", lambda ops, *_: {op for op in ops if not str(op).startswith(f"{failed} ")})
    ops = model_spec(read_header(tiny_file("wide", "q8_0"))).ops(("f16", "f16"))
    assert selection.choose_kernels(ops, PallasBackend(target=Target()))[1] == fallbacks
