"""The models' mathematics, against transformers and the `gguf` package."""

from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

import jinfer
from jinfer.models.decoder import forward
from jinfer.models.layers.base import CacheSize
from jinfer.ops.batch import Chunk, pack
from jinfer.ops.kv_cache import pages_for
from jinfer.weights.decode import DECODERS
from tests import levels, tiny
from tests.blocks import random_blocks
from tests.edit import decoded, edited
from tests.fuse import fused

EXPECTED = np.load(Path(__file__).parents[1] / "expected/tiny_logits.npz")
TOKENS = EXPECTED["tokens"]


def logits_of(path, **options):
    model = jinfer.load(path, **options)
    return np.asarray(jax.jit(model.apply)(model.params, TOKENS))


def assert_matches(logits, name):
    np.testing.assert_allclose(np.asarray(logits)[EXPECTED["positions"]], EXPECTED[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_pure_function_gives_the_logits_of_transformers(tiny_file, name):
    assert_matches(logits_of(tiny_file(name)), name)


@pytest.mark.parametrize("kernels", levels.ALL)
@pytest.mark.parametrize("name", ["llama-llama3", "qwen35moe"])
def test_so_does_the_engine_with_all_kernels(tiny_file, monkeypatch, name, kernels):
    monkeypatch.setenv("JINFER_KERNELS", kernels)
    assert jinfer.load(tiny_file(name)).backend.name == kernels
    with jinfer.LLM(tiny_file(name), cache_type_k="f32", cache_type_v="f32", ubatch_size=20, parallel=20) as llm:
        assert_matches(llm.logits(TOKENS), name)


@pytest.mark.parametrize(
    ("kernels", "placement", "groups"),
    [
        ("reference", {}, 1),
        (levels.FASTEST, {"device": "CPU0,CPU1", "tensor_split": "1,1", "cpu_moe": True}, 3),
        (levels.FASTEST, {"device": "CPU0,CPU1", "split_mode": "tensor"}, 1),
    ],
    ids=["reference", "layer split with --cpu-moe", "tensor parallel"],
)
def test_an_moe_without_a_shared_expert_runs_in_the_engine(tiny_file, monkeypatch, kernels, placement, groups):
    monkeypatch.setenv("JINFER_KERNELS", kernels)
    options = {"cache_type_k": "f32", "cache_type_v": "f32", "spec_type": "none", "warmup": False}
    with jinfer.LLM(tiny_file("qwen3moe"), **options, **placement) as llm:
        assert len(llm.plan.groups) == groups
        assert_matches(llm.logits(TOKENS), "qwen3moe")


@pytest.mark.parametrize("scaling", ["linear", "yarn"])
def test_options_scale_rope_as_a_file_does(tiny_file, scaling):
    config = tiny.MODELS[f"qwen2-{scaling}"]["rope_scaling"]
    options = {"rope_scale": config["factor"], "yarn_orig_ctx": config.get("original_max_position_embeddings")}
    assert_matches(logits_of(tiny_file("qwen2"), rope_scaling=scaling, **options), f"qwen2-{scaling}")
    assert_matches(logits_of(tiny_file(f"qwen2-{scaling}"), rope_scaling="none"), "qwen2")


def test_the_pure_function_maps_over_a_batch(tiny_file):
    model = jinfer.load(tiny_file("qwen2"))
    both = jax.jit(jax.vmap(model.apply, (None, 0)))(model.params, np.stack([TOKENS[::-1], TOKENS]))
    assert_matches(both[1], "qwen2")
    np.testing.assert_array_equal(both[0], model.apply(model.params, TOKENS[::-1].tolist()))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kernels"), [("qwen35", None), ("qwen35", "reference"), ("qwen4exp", "reference")])
def test_images_turn_rope_by_row_and_column(tiny_file, monkeypatch, name, kernels):
    monkeypatch.setenv("JINFER_KERNELS", kernels or levels.FASTEST)
    model = jinfer.load(tiny_file(name))
    pages = pages_for(len(TOKENS))
    batch = pack([Chunk(TOKENS, 0, range(pages))], len(TOKENS), 1, pages, model.backend)
    batch = batch.replace(coordinates=EXPECTED["coordinates"].T.astype(np.int32))
    cache = model.backend.reserve(model.spec.cache_shapes(CacheSize(pages, 1, ("f32", "f32"))))
    activations, _ = jax.jit(forward)(model.params, cache, batch)
    assert_matches(model.params.head(activations.hidden, batch.rows), f"{name}-mrope")


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
@pytest.mark.slow
def test_fused_tensors_give_the_same_logits(tiny_file, tmp_path, monkeypatch, name):
    path = fused(tiny_file(name), tmp_path / "fused.gguf")
    np.testing.assert_array_equal(logits_of(path), logits_of(tiny_file(name)))
    monkeypatch.setenv("JINFER_KERNELS", "reference")
    assert_matches(logits_of(path), name)


def test_a_list_of_layer_kinds_overrides_the_interval(tiny_file, tmp_path):
    kinds = list(jinfer.load(tiny_file("qwen35")).config.recurrent)
    metadata = {"qwen35.full_attention_interval": 2, "qwen35.attention.recurrent_layers": kinds}
    assert_matches(logits_of(edited(tiny_file("qwen35"), tmp_path / "listed.gguf", metadata)), "qwen35")


def test_a_declared_mtp_block_may_be_absent(tiny_file, tmp_path):
    block = {name: None for name in decoded(tiny_file("qwen35-mtp")) if name.startswith("blk.5.")}
    assert block
    assert_matches(logits_of(edited(tiny_file("qwen35-mtp"), tmp_path / "plain.gguf", tensors=block)), "qwen35-mtp")


def test_every_type_runs_in_a_model(tiny_file, tmp_path, caplog):
    source = tiny_file("wide")
    types = sorted(DECODERS.keys() - {"Q1_0", "Q2_0"})  # `gguf` cannot decode these two
    matrices = {name: values.shape for name, values in decoded(source).items() if values.ndim == 2}
    for first in range(0, len(types), len(matrices)):
        pairs = zip(matrices.items(), types[first:], strict=False)
        blocks = {name: (random_blocks(type, *shape), gguf.GGMLQuantizationType[type]) for (name, shape), type in pairs}
        # Random blocks are far larger than trained weights, so small norms keep attention from becoming chaotic.
        norms = {name: 0.1 * values for name, values in decoded(source).items() if values.ndim == 1}
        mixed = edited(source, tmp_path / f"mixed{first}.gguf", tensors=blocks | norms)
        expected = logits_of(edited(source, tmp_path / f"plain{first}.gguf", tensors=decoded(mixed)))
        assert np.linalg.norm(logits_of(mixed) - expected) < 0.03 * np.linalg.norm(expected)
    assert "run through the plain-JAX reference" in caplog.text


def test_a_split_file_gives_the_same_logits(tiny_file, llama_cpp, tmp_path):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 10, tiny_file("llama"), tmp_path / "part")
    assert len(list(tmp_path.iterdir())) > 1
    np.testing.assert_array_equal(logits_of(tmp_path), logits_of(tiny_file("llama")))
