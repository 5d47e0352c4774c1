"""Layer splits and host offload run the same kernels as one device, so they have its bits."""

import functools

import numpy as np
import pytest

from jinfer.engine.core import EngineCore
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.model_runner import ModelRunner
from tests.engine.support import (
    GREEDY,
    SAMPLED,
    Parity,
    assert_all_came_back,
    compilations,
    logits_of,
    outcome,
    record_calls,
    text,
)

SIZES = {"ctx_size": 256, "ubatch_size": 24, "parallel": 3}
TWO, THREE, FOUR = (",".join(f"CPU{index}" for index in range(count)) for count in (2, 3, 4))
MTP = {"spec_type": "draft-mtp", "spec_draft_n_max": 3}
HALVES = {"device": TWO, "tensor_split": "1,1"}
# The target, its KV type, any -md, the placement, and the stages that it makes.
PLACEMENTS = {
    "layers 1,1": ("hybrid-mtp", "q8_0", None, MTP | HALVES, 2),
    "experts on the host, 3,1": (
        "moe-mtp",
        "f16",
        None,
        MTP | {"device": TWO, "tensor_split": "3,1", "cpu_moe": True},
        8,
    ),
    "layers on four": ("moe-mtp", "q4_0", None, MTP | {"device": FOUR}, 4),
    "a drafter apart": (
        "hybrid",
        "bf16",
        "dflash2",
        HALVES | {"spec_type": "draft-dflash2", "device_draft": "CPU2"},
        2,
    ),
    "some layers on the host": (
        "hybrid",
        "f32",
        "small-hybrid",
        {"spec_type": "draft-simple", "device": "CPU0", "device_draft": "CPU1", "n_gpu_layers": 2},
        2,
    ),
}


@pytest.fixture(scope="module")
def engines(engine_for, drafter_file):
    """One device with no drafts, and the placement."""

    @functools.cache
    def start(name):
        target, type, draft, options, _ = PLACEMENTS[name]
        path = drafter_file(target, "q8_0")
        sizes = SIZES | {"cache_type_k": type, "cache_type_v": type}
        drafts = {"model_draft": draft and drafter_file(draft), "spec_draft_n_max": 3}
        return engine_for(path, **sizes), engine_for(path, **sizes | drafts | options)

    return start


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACEMENTS)
def test_logits_replies_and_cache_hits_are_those_of_one_device(engines, job, name):
    def turns(engine):
        firsts = [job(engine, text(i, 70), [None, Parity()][i % 2], max_tokens=30, **SAMPLED) for i in range(5)]
        prompts = [[*text(i, 70), *each.wait().tokens, 7] for i, each in enumerate(firsts)]
        return firsts, [job(engine, prompt, max_tokens=20, **GREEDY).wait() for prompt in prompts]

    alone, placed = engines(name)
    assert len(placed._core.executor.runner.stages) >= PLACEMENTS[name][-1]
    np.testing.assert_array_equal(logits_of(placed, text(9, 100)), logits_of(alone, text(9, 100)))
    with compilations() as compiled:
        firsts, seconds = turns(placed)
    assert list(map(outcome, firsts + seconds)) == [outcome(each) for jobs in turns(alone) for each in jobs]
    assert [each.last.cached for each in seconds] == [99] * 5 and compiled == []
    assert sum(each.last.accepted for each in seconds) > 25
    assert_all_came_back(placed, job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-bias", {"device": THREE, "tensor_split": "1,1,1"}),
        ("qwen2", HALVES),  # its head is its embedding
        ("qwen3", {"device": FOUR, "override_tensor": [r"token_embd=CPU,blk\.0\.ffn_up=CPU2,blk\.1\.attn_q=CPU"]}),
    ],
)
def test_the_other_architectures(engine_for, name, options):
    alone, placed = (engine_for(name, **SIZES | each) for each in ({}, options))
    assert len(placed._core.executor.runner.stages) > 1
    np.testing.assert_array_equal(logits_of(placed, text(9, 100)), logits_of(alone, text(9, 100)))


@pytest.mark.slow
def test_tensor_parallelism_with_experts_on_the_host(engine_for, drafter_file, job):
    sizes = SIZES | {"cache_type_k": "f32", "cache_type_v": "f32"}
    options = MTP | {"device": TWO, "split_mode": "tensor", "n_cpu_moe": 2}
    alone, placed = (engine_for(drafter_file("moe-mtp"), **sizes | each) for each in ({}, options))
    assert [len(stage.mesh.devices) for stage in placed._core.executor.runner.stages] == [2, 1, 2, 1, 2]
    np.testing.assert_allclose(logits_of(placed, text(9, 100)), logits_of(alone, text(9, 100)), atol=1e-4)
    got, wanted = (job(engine, text(1, 30), max_tokens=40, **GREEDY).wait() for engine in (placed, alone))
    assert got.tokens == wanted.tokens and got.last.accepted > 10


@pytest.mark.slow
def test_transfers_grow_with_batches_and_equal_stages_share_a_program(engines, job, monkeypatch):
    engine = engines("experts on the host, 3,1")[1]
    moves = record_calls(monkeypatch, (DeviceMesh, "put"))

    def count(tokens):
        moves.clear()
        job(engine, text(0, tokens), max_tokens=0, cache_prompt=False).wait()
        return len(moves)

    assert count(5) == count(24) == count(72) / 3 > 0
    host = engine.meshes[engine.plan.machine.host,]
    experts = [stage for stage in engine._core.executor.runner.stages if stage.mesh is host]
    assert len(experts) == 4 > len({id(stage._programs[24, False]) for stage in experts})


@pytest.mark.slow
def test_a_prefill_keeps_every_stage_busy(engines, job, monkeypatch):
    engine = engines("layers on four")[1]
    calls = record_calls(monkeypatch, (ModelRunner, "forward"), (EngineCore, "_read"))
    job(engine, text(0, 240), max_tokens=1, cache_prompt=False).wait()
    assert calls.index("_read") >= 4 and calls.count("forward") == 10
