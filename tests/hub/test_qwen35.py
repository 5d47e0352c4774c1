import re

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from jinfer.hub import convert as converter
from jinfer.hub.checkpoint import StoredTensor
from jinfer.hub.convert import convert
from tests.edit import decoded
from tests.hub.support import edit_json, edit_tensors, refusal, without
from tests.tiny import MODELS, write_checkpoint

EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def moe(tmp_path):
    return write_checkpoint(tmp_path / "moe", "qwen35moe")


def converted(folder, out):
    convert(folder, out, "q8_0")
    return out.read_bytes()


def apart(tensors):
    """The layout with one matrix for each expert and role."""
    result = {name: values for name, values in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - result.keys():
        module, _, kind = name.rpartition(".")
        roles = kind.split("_")[:-1]
        for expert, rows in enumerate(tensors[name]):
            for role, part in zip(roles, np.split(rows, len(roles)), strict=True):
                result[f"{module}.{expert}.{role}_proj.weight"] = part
    return result


def test_the_delta_net_takes_the_form_of_gguf(tmp_path, out):
    folder = write_checkpoint(tmp_path / "dense", "qwen35")
    edit_tensors(folder, lambda tensors: {name: values.astype(ml_dtypes.bfloat16) for name, values in tensors.items()})
    convert(folder, out, "f32")
    tensors = load_file(folder / "model.safetensors")
    written = decoded(out)
    stored = {name.removeprefix("model.layers.0."): values.astype(np.float32) for name, values in tensors.items()}
    heads = [0, 3, 1, 4, 2, 5]
    inner = np.arange(96).reshape(6, 16)[heads].ravel()
    channels = [*range(64), *64 + inner]
    for name, want in {
        "attn_norm.weight": stored["input_layernorm.weight"] + 1,
        "attn_qkv.weight": stored["linear_attn.in_proj_qkv.weight"][channels],
        "attn_gate.weight": stored["linear_attn.in_proj_z.weight"][inner],
        "ssm_alpha.weight": stored["linear_attn.in_proj_a.weight"][heads],
        "ssm_beta.weight": stored["linear_attn.in_proj_b.weight"][heads],
        "ssm_conv1d.weight": stored["linear_attn.conv1d.weight"][channels, 0],
        "ssm_a": -np.exp(stored["linear_attn.A_log"][heads]),
        "ssm_dt.bias": stored["linear_attn.dt_bias"][heads],
        "ssm_norm.weight": stored["linear_attn.norm.weight"],
        "ssm_out.weight": stored["linear_attn.out_proj.weight"][:, inner],
    }.items():
        np.testing.assert_array_equal(written[f"blk.0.{name}"], want, name, strict=True)


def test_routers_and_convolutions_stay_f32(tiny_file):
    for tensor in gguf.GGUFReader(tiny_file("qwen35moe", "q8_0")).tensors:
        assert tensor.tensor_type.name == ("F32" if re.search("norm|_inp|conv|ssm_a$|bias", tensor.name) else "Q8_0")


def test_the_mtp_block_follows_the_layers(tmp_path, out, tiny_file):
    folder = write_checkpoint(tmp_path / "mtp", "qwen35-mtp")
    convert(folder, out, "f32")
    fields = gguf.GGUFReader(out).fields
    written = decoded(out)
    stored = load_file(folder / "model.safetensors")
    assert [fields[f"qwen35.{key}"].contents() for key in ("block_count", "nextn_predict_layers")] == [6, 1]
    for name, want in {
        "nextn.eh_proj": stored["mtp.fc.weight"],
        "nextn.enorm": stored["mtp.pre_fc_norm_embedding.weight"] + 1,
        "nextn.hnorm": stored["mtp.pre_fc_norm_hidden.weight"] + 1,
        "nextn.shared_head_norm": stored["mtp.norm.weight"] + 1,
        "attn_q": stored["mtp.layers.0.self_attn.q_proj.weight"],
    }.items():
        np.testing.assert_array_equal(written[f"blk.5.{name}.weight"], want, name)

    edit_tensors(folder, lambda tensors: {name: tensors[name] for name in tensors if not name.startswith("mtp.")})
    assert converted(folder, out) == tiny_file("qwen35", "q8_0").read_bytes()


def test_a_multimodal_checkpoint_gives_its_language_model(moe, out):
    plain = converted(moe, out)
    vision = {"model.visual.patch_embed.proj.bias": np.ones(8, "f4")}
    text = MODELS["qwen35moe"] | {"layer_types": 3 * ["linear_attention"] + ["full_attention"]}
    (moe / "config.json").unlink()
    edit_json(moe / "config.json", model_type="qwen3_5_moe", text_config=without(text, "full_attention_interval"))
    edit_tensors(
        moe, lambda tensors: {k.replace("model.", "model.language_model."): tensors[k] for k in tensors} | vision
    )
    assert converted(moe, out) == plain

    edit_json(moe / "config.json", tie_word_embeddings=True)
    edit_tensors(moe, lambda tensors: without(tensors, "lm_head.weight"))
    convert(moe, out, "f32")
    assert "output.weight" not in decoded(out)


@pytest.mark.parametrize("layout", [dict, apart])
def test_experts_are_read_in_slices_from_either_layout(moe, out, monkeypatch, layout):
    plain = converted(moe, out)
    read = StoredTensor.__getitem__
    sizes = []

    def watched(tensor, rows):
        values = read(tensor, rows)
        sizes.append(values.size if ".experts." in tensor.name else 0)
        return values

    edit_tensors(moe, layout)
    monkeypatch.setattr(converter, "SLICE", 3 * 32 * 64)
    monkeypatch.setattr(StoredTensor, "__getitem__", watched)
    assert converted(moe, out) == plain
    assert 0 < max(sizes) <= 2 * converter.SLICE


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"layer_types": ["linear_attention", "full_attention"] + 2 * ["linear_attention"]}, "equal intervals"),
        ({"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ({"linear_num_key_heads": 3}, "3 key heads"),
        ({"attention_bias": True}, "attention_bias"),
        ({"num_experts_per_tok": 9}, "only 8 experts"),
        ({"moe_intermediate_size": 64}, "implies the shape (8, 128, 64)"),
        ({"rope_parameters": {"partial_rotary_factor": 0.1}}, "rotate 3 of"),
        ({"rope_parameters": {"mrope_section": [1, 1, 2]}}, "[2, 1, 1] or more"),
        ({"rope_parameters": {"mrope_section": [2, "1"]}}, "mrope_section"),
        ({"text_config": []}, "'text_config' should be of type dict"),
    ],
)
def test_configs_that_would_give_a_wrong_model(moe, out, changes, cause):
    edit_json(moe / "config.json", **changes)
    assert cause in refusal(convert, moe, out, "f16")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: without(apart(tensors), f"{EXPERTS}.7.up_proj.weight"), "7.up_proj.weight' is missing"),
        (lambda tensors: tensors | apart(tensors), "has no place"),
        (lambda tensors: tensors | {f"{EXPERTS}.down_proj": np.full((8, 64, 32), np.inf, "f4")}, f"'{EXPERTS}.*.down"),
        (lambda tensors: tensors | {"mtp.norm.weight": np.ones(64, "f4")}, "'mtp.layers.0.input_layernorm.weight'"),
    ],
)
def test_bad_tensors_are_named(moe, out, change, cause):
    edit_tensors(moe, change)
    assert cause in refusal(convert, moe, out, "f16")
