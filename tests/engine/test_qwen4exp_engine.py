"""Qwen3.8-Flash-Next in the engine, on prompts that are far longer than what its sparse attention reads."""

import numpy as np
import pytest

from jinfer.executor.speculative.costs import StepCostModel
from jinfer.models.config import TABLE_SCALE
from tests import tiny
from tests.edit import edited
from tests.engine.support import GREEDY, SAMPLED, assert_all_came_back, logits_of, outcome, text
from tests.engine.test_stages import TWO
from tests.fuse import fused

pytestmark = pytest.mark.slow

SIZES = {"ctx_size": 384, "parallel": 3, "cache_type_k": "f32", "cache_type_v": "f32", "spec_draft_n_max": 3}
# N-grams stop at the end token.
PROMPTS = [[*text(i, 30 + i), tiny.IM_END, *text(-i, 25)] for i in range(1, 4)]


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    monkeypatch.setattr(StepCostModel, "observe", lambda *_: None)


@pytest.fixture(scope="module")
def alone(engine_for, drafter_file, job):
    """The logits of a prompt, and two turns of each, all in one chunk and with no drafts, company or cache."""
    engine = engine_for(drafter_file("streams"), ubatch_size=128, **SIZES)
    turns = []
    for prompt in PROMPTS:
        first = job(engine, prompt, max_tokens=25, cache_prompt=False, **SAMPLED).wait()
        turns.append(
            (first, job(engine, [*prompt, *first.tokens, 7], max_tokens=20, cache_prompt=False, **GREEDY).wait())
        )
    return logits_of(engine, PROMPTS[0]), [each for jobs in zip(*turns, strict=True) for each in jobs]


def two_turns(engine, job):
    """All at once, in chunks that cut the groups of tokens."""
    firsts = [job(engine, prompt, max_tokens=25, **SAMPLED) for prompt in PROMPTS]
    prompts = [[*prompt, *each.wait().tokens, 7] for prompt, each in zip(PROMPTS, firsts, strict=True)]
    seconds = [each.wait() for each in [job(engine, prompt, max_tokens=20, **GREEDY) for prompt in prompts]]
    assert [each.last.cached for each in seconds] == [len(prompt) + 24 for prompt in PROMPTS]
    accepted, drafted = (sum(getattr(each.last, name) for each in firsts + seconds) for name in ("accepted", "drafted"))
    assert 20 < accepted < drafted - 20
    assert_all_came_back(engine, job)
    return firsts + seconds


@pytest.mark.parametrize(
    ("draft", "options", "stages"),
    [
        ("streams-borrower", {"spec_type": "draft-mtp", "device": TWO, "tensor_split": "1,1", "n_cpu_moe": 1}, 4),
        ("dflash2", {"spec_type": "draft-dflash2", "device": "CPU1", "n_gpu_layers": 3}, 2),
    ],
    ids=["MTP and a layer split", "DFlash2 and a layer on the host"],
)
def test_chunks_cache_hits_drafts_and_stages_change_no_bit(
    engine_for, drafter_file, job, alone, draft, options, stages
):
    engine = engine_for(drafter_file("streams"), ubatch_size=19, model_draft=drafter_file(draft), **SIZES | options)
    assert len(engine._core.executor.runner.stages) == stages
    np.testing.assert_array_equal(logits_of(engine, PROMPTS[0]), alone[0])
    assert list(map(outcome, two_turns(engine, job))) == list(map(outcome, alone[1]))


def test_tensor_parallelism_of_a_fused_file_with_its_own_mtp_block(engine_for, drafter_file, job, alone, tmp_path):
    """A table with a scale is read as a GPU reads any: by calling the host, from a stage of its own."""
    scaled = edited(drafter_file("streams-mtp"), tmp_path / "scaled.gguf", tensors={TABLE_SCALE: np.float32([1])})
    path = fused(scaled, tmp_path / "fused.gguf")
    engine = engine_for(path, ubatch_size=19, spec_type="draft-mtp", device=TWO, split_mode="tensor", **SIZES)
    assert len(engine._core.executor.runner.stages) == 2
    np.testing.assert_allclose(logits_of(engine, PROMPTS[0]), alone[0], rtol=0, atol=1e-4)
    assert [each.tokens for each in two_turns(engine, job)] == [each.tokens for each in alone[1]]
