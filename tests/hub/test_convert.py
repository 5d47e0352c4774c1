import json
import math

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from jinfer.hub import convert as converter
from jinfer.hub.convert import convert
from jinfer.hub.targets import CONVERTER_VERSION, TYPES
from jinfer.options.sampling import Sampling
from jinfer.settings import suggested_sampling
from jinfer.weights.header import read_header
from tests.hub.support import edit_json, edit_tensors, refusal, shard, start_python, without
from tests.models.test_logits import EXPECTED, TOKENS
from tests.tiny import MODELS, write_checkpoint

UP = "model.layers.0.mlp.up_proj.weight"


def converted(folder, out, type="f32"):
    convert(folder, out, type)
    return out.read_bytes()


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", ["llama-bias", "qwen2", "qwen3"])
def test_every_tensor_arrives_under_its_standard_name(tmp_path, out, name):
    folder = write_checkpoint(tmp_path / name, name)
    convert(folder, out, "f32")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[MODELS[name]["model_type"].upper()], 2)
    written = tensors_of(out)
    for source, values in load_file(folder / "model.safetensors").items():
        if name == "llama-bias" and ("q_proj" in source or "k_proj" in source):
            values = values[[head + c * 8 + i for head in range(0, len(values), 16) for i in range(8) for c in (0, 1)]]
        np.testing.assert_array_equal(written.pop(names.get_name(source, (".weight", ".bias"))).data, values)
    assert not written
    assert gguf.GGUFReader(out).fields["jinfer.converter_version"].contents() == CONVERTER_VERSION


@pytest.mark.parametrize(("type", "error"), [("f16", 2**-11), ("bf16", 2**-8), ("q8_0", 0.005), ("Q4_0", 0.13)])
def test_types(llama, out, type, error):
    exact = out.with_name("exact.gguf")
    convert(llama, exact, "f32")
    convert(llama, out, type)
    for tensor, want in zip(tensors_of(out).values(), tensors_of(exact).values(), strict=True):
        assert tensor.tensor_type.name == (type.upper() if want.data.ndim == 2 else "F32")
        got = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.abs(got - want.data).max() <= error * np.abs(want.data).max()


def test_rows_that_are_not_whole_blocks_become_f16(llama, out):
    edit_json(llama / "config.json", intermediate_size=151)
    edit_tensors(llama, lambda tensors: {k: v[:151, :151].copy() if "mlp" in k else v for k, v in tensors.items()})
    convert(llama, out, "q8_0")
    tensors = tensors_of(out)
    assert [tensors[f"blk.1.ffn_{x}.weight"].tensor_type.name for x in ("up", "down")] == ["Q8_0", "F16"]
    np.testing.assert_array_equal(
        tensors["output_norm.weight"].data, load_file(llama / "model.safetensors")["model.norm.weight"]
    )


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_checkpoints_lose_nothing(llama, out, stored):
    edit_tensors(llama, lambda tensors: {name: values.astype(stored) for name, values in tensors.items()})
    narrow = converted(llama, out)
    edit_tensors(llama, lambda tensors: {name: values.astype(np.float32) for name, values in tensors.items()})
    assert converted(llama, out) == narrow


def test_the_form_of_a_checkpoint_changes_nothing(llama, out, monkeypatch):
    plain = converted(llama, out, "q8_0")
    monkeypatch.setattr(converter, "SLICE", 500)
    edit_tensors(llama, lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")})
    for path in shard(llama).glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert converted(llama, out, "q8_0") == plain


@pytest.mark.parametrize(("scale", "kept"), [(1, False), (2, True)])
def test_a_stored_tied_head_is_kept_only_if_it_differs(llama, out, scale, kept):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    edit_tensors(llama, lambda tensors: tensors | {"lm_head.weight": scale * tensors["model.embed_tokens.weight"]})
    convert(llama, out, "f32")
    assert ("output.weight" in tensors_of(out)) == kept


@pytest.mark.parametrize("name", ["qwen3", "qwen3-linear", "qwen3-llama3", "qwen3-yarn"])
def test_both_forms_of_rope_settings_agree(tmp_path, out, name):
    folder = write_checkpoint(tmp_path / name, name)
    config = MODELS[name]
    old = converted(folder, out)
    parameters = {"rope_type": "default", "rope_theta": config["rope_theta"]} | config.get("rope_scaling", {})
    edit_json(folder / "config.json", rope_theta=None, rope_scaling=None, rope_parameters=parameters)
    assert converted(folder, out) == old


def test_yarn_keys(tmp_path, out):
    convert(write_checkpoint(tmp_path / "yarn", "qwen3-yarn"), out, "f32")
    fields = gguf.GGUFReader(out).fields
    prefix = "qwen3.rope.scaling."
    assert {key.removeprefix(prefix): fields[key].contents() for key in fields if key.startswith(prefix)} == {
        "type": "yarn",
        "factor": 16,
        "original_context_length": 32,
        "yarn_beta_fast": 2,
        "yarn_beta_slow": 0.25,
        "attn_factor": pytest.approx(1.1 / (1 + 0.1 * math.log(16))),
    }


def test_llama3_divisors(tmp_path, out):
    convert(write_checkpoint(tmp_path / "llama3", "llama-llama3"), out, "q8_0")
    # The wavelengths are 6.3, 19.9, 62.8 and so on, and the blend lies between 8 and 32.
    np.testing.assert_allclose(tensors_of(out)["rope_freqs.weight"].data, [1, 3.29955, 8, 8, 8, 8, 8, 8], rtol=1e-4)


def test_a_window_that_is_not_in_use_is_accepted(tmp_path, out):
    folder = write_checkpoint(tmp_path / "qwen2", "qwen2")
    plain = converted(folder, out)
    for use, first in [(False, 0), (True, 2)]:
        edit_json(folder / "config.json", sliding_window=16, use_sliding_window=use, max_window_layers=first)
        assert converted(folder, out) == plain


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gemma"}, "'gemma'; known: llama, qwen2, qwen3"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, "truncate"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "differ between layers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, "sliding_attention"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({"hidden_size": "64"}, "'hidden_size' should be of type int"),
        ({"num_attention_heads": 0}, "positive"),
        ({"num_key_value_heads": 3}, "3 key heads"),
        ({"num_key_value_heads": 4}, "implies the shape (64, 64)"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "is missing"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": 10**9}, "vocab_size"),
    ],
)
def test_configs_that_would_give_a_wrong_model(llama, out, changes, cause):
    edit_json(llama / "config.json", **changes)
    assert cause in refusal(convert, llama, out, "f16")
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: without(tensors, "lm_head.weight"), "'lm_head.weight' is missing"),
        (lambda tensors: tensors | {UP + "_scale": tensors[UP]}, "has no place"),
        (lambda tensors: tensors | {UP: tensors[UP].astype(np.int8)}, "is I8"),
        (lambda tensors: tensors | {UP: tensors[UP] * np.nan}, "not finite"),
        (lambda tensors: tensors | {UP: tensors[UP] * 1e6}, "overflows F16"),
    ],
)
def test_bad_tensors_leave_the_old_file(llama, out, change, cause):
    out.write_text("old")
    edit_tensors(llama, change)
    assert cause in refusal(convert, llama, out, "f16")
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "old"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model-00002-of-00002.safetensors"])
@pytest.mark.parametrize("cause", ["missing", "cut short", "Git LFS"])
def test_bad_files_are_named(llama, out, name, cause):
    path = shard(llama) / name
    path.write_bytes(path.read_bytes()[:-1] if cause == "cut short" else b"version https://git-lfs.github.com/spec/v1")
    if cause == "missing":
        path.unlink()
    message = refusal(convert, llama, out, "f16")
    assert message.startswith(str(path)) and cause in message


def test_an_index_names_only_files_in_its_folder(llama, out):
    index = shard(llama) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {UP: "../other.safetensors"}}))
    assert "in this folder" in refusal(convert, llama, out, "f16")


def test_bad_destinations(llama, out):
    assert "the types are f32" in refusal(convert, llama, out, "q4_k_m")
    assert "there is no folder" in refusal(convert, llama, out / "model.gguf", "f16")
    assert "it is a folder" in refusal(convert, llama, out.parent, "f16")
    assert "part of the checkpoint" in refusal(convert, llama, llama / "model.safetensors", "f16")
    assert "too long" in refusal(convert, llama, out.with_name("m" * 300), "f16")


@pytest.mark.parametrize("room", [1000, 100_000], ids=["in the header", "in a tensor"])
@pytest.mark.slow
def test_a_full_disk(llama, out, room):
    out.write_text("old")
    process = start_python(
        f"from jinfer.hub.convert import convert; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room})); "
        f"convert(Path({str(llama)!r}), Path({str(out)!r}), 'f32')"
    )
    assert process.communicate()[1].splitlines()[-1] == f"cannot write {out}: File too large"
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "old"


def test_an_interrupt(llama, out, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(gguf, "quantize", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert(llama, out, "q8_0")
    assert not any(out.parent.iterdir())


@pytest.mark.parametrize(
    ("name", "type"),
    [
        # qwen3-yarn is left out, since llama.cpp ignores a file's yarn_beta_fast and yarn_beta_slow.
        *zip(["llama-bias", "llama-llama3", "qwen2-linear", "qwen2-yarn", "wide"], TYPES, strict=True),
        *((name, "f32") for name in ("wide", "qwen3", "qwen3moe", "qwen35", "qwen35moe")),
        ("qwen35-mtp", "f16"),
        ("qwen35moe", "q8_0"),
    ],
)
def test_llama_cpp_gets_the_logits_of_transformers_from_the_file(llama_cpp_logits, tmp_path, out, name, type):
    convert(write_checkpoint(tmp_path / name, name), out, type)
    found = llama_cpp_logits(out, TOKENS)[EXPECTED["positions"]]
    distances = np.linalg.norm(found - EXPECTED[name], axis=1) / np.linalg.norm(EXPECTED[name], axis=1)
    # Random weights amplify rounding. Unrelated logits would be 1.4 apart.
    assert np.median(distances) < {"f32": 1e-5, "f16": 0.005, "bf16": 0.03, "q8_0": 0.08, "q4_0": 0.7}[type]


@pytest.mark.slow
def test_llama_cpp_answers_from_a_real_model(llama_cpp, smollm):
    flags = ("-n", 10, "-t", 1, "-c", 256, "--temp", 0, "--single-turn")
    assert "Paris" in llama_cpp(
        "llama-completion", "-m", smollm("q8_0"), "-p", "What is the capital of France?", *flags
    )


def test_the_checkpoints_sampling_defaults_are_kept(llama, out, caplog):
    defaults = {"temperature": 1, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.25, "min_p": None}
    edit_json(llama / "generation_config.json", do_sample=True, **defaults)
    convert(llama, out, "f32")
    assert suggested_sampling(read_header(out)) == Sampling(temperature=1, top_k=20, top_p=0.75, repeat_penalty=1.25)
    fields = gguf.GGUFReader(out).fields
    assert [fields[f"general.sampling.{key}"].types[0].name for key in ("temp", "top_k")] == ["FLOAT32", "INT32"]
    assert not caplog.records


def test_a_sampling_default_that_cannot_be_used_is_left_out(llama, out, caplog):
    edit_json(llama / "generation_config.json", top_p=7, top_k=3)
    convert(llama, out, "f32")
    assert suggested_sampling(read_header(out)) == Sampling(top_k=3) and "top_p must be" in caplog.text
