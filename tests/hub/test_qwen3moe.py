"""Converting Qwen3's mixtures of experts. Their logits are among those of test_convert.py and models/test_logits.py."""

import json

import pytest

from jinfer.hub.convert import convert
from tests import tiny
from tests.hub.support import refusal


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"norm_topk_prob": False}, "without norm_topk_prob"),
        ({"mlp_only_layers": [0]}, "layers without experts"),
        ({"decoder_sparse_step": 2}, "layers without experts"),
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 28}, "sliding_attention"),
    ],
)
def test_what_gguf_cannot_express_is_refused(tmp_path, changes, cause):
    folder = tiny.write_checkpoint(tmp_path, "qwen3moe", **changes)
    assert cause in refusal(convert, folder, tmp_path / "out.gguf", "f32")


def test_the_count_of_experts_may_have_its_newer_name(tmp_path, tiny_file):
    config = dict(tiny.MODELS["qwen3moe"])
    config["num_local_experts"] = config.pop("num_experts")
    folder = tiny.write_checkpoint(tmp_path / tiny_file("qwen3moe").parent.name, "qwen3moe")
    (folder / "config.json").write_text(json.dumps(config))
    convert(folder, tmp_path / "out.gguf", "f32")
    assert (tmp_path / "out.gguf").read_bytes() == tiny_file("qwen3moe").read_bytes()
