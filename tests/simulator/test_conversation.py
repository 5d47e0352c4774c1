"""What crashes llama-server: two GPUs and drafts, a long prompt and then an image, and sleeping and waking."""

from dataclasses import replace

import pytest

from tests import drawings, tiny_vision
from tests.simulator import models

pytestmark = pytest.mark.slow

TEXT = "".join(chr(97 + index * index % 26) for index in range(300))  # which takes five steps
SIZES = {"ctx_size": 512, "ubatch_size": 64, "parallel": 1, "image_max_tokens": 30, "warmup": False}
ROUNDING = 128 << 10  # the driver rounds each array up to 512 bytes, which the plan leaves to its margin
# The placement, the kind of drafts, and any drafter's file.
SETUPS = {
    "by tensors with MTP": ({"split_mode": "tensor"}, "draft-mtp", None),
    "by layers with DFlash2": ({"split_mode": "layer", "tensor_split": (1, 1)}, "draft-dflash2", "dflash2"),
}


def outcomes(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.mark.parametrize("setup", SETUPS)
def test_drafts_and_sleep_change_nothing(simulator, model_file, vision_files, tmp_path, setup):
    placement, kind, drafter = SETUPS[setup]
    path = tiny_vision.with_markers(model_file("hybrid-mtp"), tmp_path / "model.gguf")
    image = tmp_path / "image.png"
    drawings.discs(96, 64).save(image)
    options = SIZES | placement | {"mmproj": str(vision_files(type="q8_0")[1])}
    drafts = {"spec_type": kind, "spec_draft_model": drafter and str(model_file(drafter)), "spec_draft_n_max": 3}

    plain = simulator.call("86,86", models.converse, path, TEXT, image, False, spec_type="none", **options)
    drafted = simulator.call("86,86", models.converse, path, TEXT, image, True, **options, **drafts)

    print(replace(drafted, replies=[]))
    assert drafted.fallbacks == []
    assert drafted.replies[0].timings.prompt_n > 4 * SIZES["ubatch_size"]
    assert outcomes(drafted.replies) == 2 * outcomes(plain.replies)
    accepted = sum(reply.timings.draft_n_accepted for reply in drafted.replies)
    assert 0 < accepted < sum(reply.timings.draft_n for reply in drafted.replies)
    for gpu in range(2):
        assert drafted.peak[gpu] <= drafted.planned[gpu] + ROUNDING
        assert drafted.asleep[gpu] < drafted.before_sleep[gpu] / 10
        assert 0.99 * drafted.before_sleep[gpu] <= drafted.after_waking[gpu] <= drafted.before_sleep[gpu]
