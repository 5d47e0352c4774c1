"""The files of Qwen3.8-Flash-Next. Its logits are among those of test_logits.py and test_drafters.py."""

import json
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jinfer
from jinfer.hub import convert as converter
from jinfer.models.arch.registry import model_spec
from jinfer.models.config import TABLE, TABLE_SCALE
from jinfer.models.layers.attention import Attention
from jinfer.models.layers.base import CacheSize
from jinfer.weights.header import read_header
from jinfer.weights.mapping import MappedFiles
from tests import tiny
from tests.edit import decoded, edited
from tests.fuse import fused
from tests.hub.support import refusal
from tests.models.drafting import load
from tests.models.test_logits import assert_matches, logits_of
from tests.planner.plans import GIB, describe_map, gpus, hollow, plan_on

SHARD = "model.layers.1.ple.ple_embedding.ngram_embedding.shard_{}.weight"


@pytest.mark.slow
def test_fused_tensors_give_the_same_logits(tiny_file, tmp_path):
    path = fused(tiny_file("qwen4exp"), tmp_path / "fused.gguf")
    assert "blk.3.hc_ffn_down_inject.weight" in read_header(path).tensors
    assert_matches(logits_of(path), "qwen4exp")


@pytest.mark.slow
def test_an_fp8_table_is_scaled(tiny_file, tmp_path):
    source = tiny_file("qwen4exp")
    codes = (16 * decoded(source)[TABLE]).astype(ml_dtypes.float8_e4m3fn)
    plain = edited(source, tmp_path / "plain.gguf", tensors={TABLE: codes.astype(np.float32) / 16})
    path = edited(
        source, tmp_path / "fp8.gguf", tensors={TABLE: codes.view(np.int8), TABLE_SCALE: np.float32([1 / 16])}
    )
    data = bytearray(path.read_bytes())  # `gguf` cannot write the type, which follows the name and the shape
    data[data.index(TABLE.encode()) + len(TABLE) + 4 + 16] = 43
    path.write_bytes(data)
    np.testing.assert_array_equal(logits_of(path), logits_of(plain))


@pytest.mark.parametrize("mode", ["mmap", "none", "mmap+mlock"])
def test_the_table_stays_in_its_file_in_every_load_mode(tiny_file, monkeypatch, mode):
    read = []
    view = MappedFiles.view
    path = tiny_file("qwen4exp")
    monkeypatch.setattr(MappedFiles, "view", lambda files, *where: read.append(where[0].name) or view(files, *where))
    table = load(path, load_mode=mode)[0].params.layers[1].mixer.table.data
    assert set(read) == read_header(path).tensors.keys() - {TABLE}
    with Path("/proc/self/maps").open() as maps:
        starts = {int(line.split("-")[0], 16) for line in maps if line.rstrip().endswith(str(path))}
    assert table.unsafe_buffer_pointer() in starts


@pytest.mark.parametrize("ratios", [[0, 0, 0, 0], None])
def test_a_lost_compress_ratio_is_recovered(tiny_file, tmp_path, caplog, ratios):
    right = tiny_file("qwen4exp")
    lost = edited(right, tmp_path / "lost.gguf", {"qwen4exp.attention.compress_ratios": ratios})
    model = jinfer.load(lost)
    assert model.config == model_spec(read_header(right)).config and model.config.indexer.groups == (0, 0, 4, 0)
    assert caplog.text.count("compress_ratios is 0 for all; using 4") == 1


def test_a_model_with_no_indexers_and_no_ratios_is_dense(tiny_file, tmp_path):
    right = tiny_file("qwen4exp")
    indexers = {name: None for name in read_header(right).tensors if ".indexer." in name}
    dense = edited(right, tmp_path / "dense.gguf", {"qwen4exp.attention.compress_ratios": [0, 0, 0, 0]}, indexers)
    assert model_spec(read_header(dense)).config.indexer is None


def test_a_sidecar_with_a_ratio_of_0_has_dense_attention(drafter_file, tmp_path):
    ple = {key: None for key in read_header(drafter_file("streams")).metadata if ".ple." in key}
    ratios = {"qwen4exp.attention.compress_ratios": [0, 0, 4, 0, 0]}
    sidecar = edited(drafter_file("streams-borrower"), tmp_path / "sidecar.gguf", ple | ratios)
    model, (file,) = load(drafter_file("streams"), sidecar)
    assert type(model.drafters[0].attention.mixer) is Attention
    assert file.spec.cache_shapes(CacheSize(1, 1, ("f16", "f16"))).kv[0].index is None
    assert "an MTP sidecar, which cannot run alone" in refusal(jinfer.load, sidecar)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"ple.layers": [0, 1]}, {}, "only in one delta-net layer"),
        ({"ple.layers": [2]}, {}, "only in one delta-net layer"),
        ({"ple.head_vocab_sizes": [53, 0, 61, 67]}, {}, "ple.head_vocab_sizes should be 4 numbers from 1"),
        ({"ple.layer_multipliers": [3, 5]}, {}, "ple.layer_multipliers should be 3 numbers"),
        ({"ple.head_offsets": [0, 53, 112, 190]}, {}, "not 257 or more rows of 32"),
        ({"attention.compress_ratios": [0, 0, 3, 0]}, {}, "groups of 3 tokens is not supported"),
        ({"attention.compress_ratios": [4]}, {}, "names 1 of 4 layers"),
        ({"hyper_connection.count": None}, {}, "lacks 'qwen4exp.hyper_connection.count'"),
        ({"ple.layers": None}, {}, "has no place in the qwen4exp architecture"),
        ({}, {TABLE: None}, f"{TABLE!r} is missing"),
        ({}, {TABLE: np.zeros((256, 32), np.int16)}, "has the type I16"),
    ],
)
def test_what_cannot_run_is_refused(tiny_file, tmp_path, metadata, tensors, cause):
    metadata = {f"qwen4exp.{key}": value for key, value in metadata.items()}
    assert cause in refusal(jinfer.load, edited(tiny_file("qwen4exp"), tmp_path / "bad.gguf", metadata, tensors))


def test_the_converter_joins_the_table_a_slice_at_a_time(tmp_path, monkeypatch):
    folder = tiny.write_checkpoint(tmp_path / "in", "qwen4exp")
    sizes = []
    quantize = gguf.quantize
    monkeypatch.setattr(converter, "SLICE", 50 * 32)  # which ends within a shard
    monkeypatch.setattr(gguf, "quantize", lambda rows, type: sizes.append(rows.shape) or quantize(rows, type))
    converter.convert(folder, tmp_path / "out.gguf", "f32")
    stored = load_file(folder / "model.safetensors")
    np.testing.assert_array_equal(
        decoded(tmp_path / "out.gguf")[TABLE], np.vstack([stored[SHARD.format(i)] for i in range(3)])
    )
    assert (256, 32) not in sizes


@pytest.mark.parametrize(
    ("changes", "dropped", "cause"),
    [
        ({"output_gate_type": None}, "", "output_gate_type 'silu'"),
        ({"ple_layer_ids": [1, 2]}, "", "only one delta-net layer"),
        ({"eos_token_id": None}, "", "need an eos_token_id"),
        ({}, SHARD.format(1), "shard_1.weight' is missing"),
        ({}, "layer_multipliers", "layer_multipliers' of 3 positive numbers"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, changes, dropped, cause):
    folder = tiny.write_checkpoint(tmp_path, "qwen4exp")
    (folder / "config.json").write_text(json.dumps(tiny.MODELS["qwen4exp"] | changes))
    stored = load_file(folder / "model.safetensors")
    save_file(
        {key: x for key, x in stored.items() if not (dropped and key.endswith(dropped))}, folder / "model.safetensors"
    )
    assert cause in refusal(converter.convert, folder, tmp_path / "out.gguf", "f32")


@pytest.mark.slow
def test_the_plan_of_the_real_shape_leaves_the_table_out(tmp_path_factory):
    header = hollow(tmp_path_factory.getbasetemp(), "Flash-Next", "Q4")
    options = {"cpu_moe": True, "ctx_size": 65_536, "spec_type": (), "override_tensor": ["per_layer_token_embd=CPU"]}
    plan = plan_on(gpus(12, ram=96), header, **options)
    assert describe_map(plan) == " ".join(["0", *["0h"] * 48, "0"]) and plan.weights_fit and not plan.notes
    assert plan.weight_bytes == pytest.approx(111.3e9 - 28.8e9, rel=0.015)
    assert plan.table_bytes == pytest.approx(28.8e9, rel=0.001)
    # 12 layers' keys, values and index; 36 delta nets, and the n-grams' window and last tokens.
    assert plan.page_bytes == 32 * 12 * (2 * 2 * 256 * 2 + 320)
    assert plan.state_bytes == 4 * (36 * (48 * 128 * 128 + 3 * 10_240) + 9 * 10_240 + 2)
    assert plan.usage[plan.machine.host]["weights"] < 76 * GIB
