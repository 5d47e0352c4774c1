"""Drafts change the number of steps, and never a token or a log-probability."""

import functools
import random

import numpy as np
import pytest

from jinfer.executor.model_runner import ModelRunner
from jinfer.executor.sampler import Sampler, SamplerOutput
from jinfer.executor.speculative.costs import StepCostModel
from tests.engine.support import (
    GREEDY,
    SAMPLED,
    Parity,
    assert_all_came_back,
    compilations,
    hang_up_after,
    outcome,
    record_calls,
    text,
)

SIZES = {"ctx_size": 256, "ubatch_size": 40, "parallel": 3}
# The target, --spec-type, -md, and whether a step is dispatched before the last is read.
MTP = ("hybrid-mtp", "draft-mtp", None, 0)
OVERLAPPED_MTP = ("hybrid-mtp", "draft-mtp", None, 1)
OTHERS = [
    ("dense", "ngram-mod", None, 0),
    ("hybrid", "ngram-simple", None, 1),
    ("moe-mtp", "ngram-map-k4v,draft-mtp", None, 1),
    ("moe", "draft-mtp", "moe-sidecar", 0),
    ("dense", "draft-simple", "small-hybrid", 1),
    ("hybrid", "draft-simple,ngram-cache", "small-dense", 0),
    ("moe-mtp", "draft-simple,draft-mtp", "small-hybrid", 0),
    ("dense", "draft-dflash2", "dflash2", 0),
    ("hybrid-mtp", "draft-dflash,draft-mtp,ngram-map-k", "dflash", 1),
    ("moe", "draft-dflash", "dflash2", 1),
]
SETUPS = [MTP, *(pytest.param(each, marks=pytest.mark.slow) for each in (OVERLAPPED_MTP, *OTHERS))]
every_setup = pytest.mark.parametrize("setup", SETUPS, ids=lambda setup: " ".join(map(str, setup)))


@pytest.fixture(scope="module")
def plain(engine_for, drafter_file):
    return functools.cache(lambda target: engine_for(drafter_file(target.removesuffix("-mtp"), "q8_0"), **SIZES))


@pytest.fixture(scope="module")
def drafting(engine_for, drafter_file):
    @functools.cache
    def start(target, types, draft, lag, **options):
        options = {"spec_type": types, "spec_draft_n_max": 8, "model_draft": draft and drafter_file(draft)} | options
        return engine_for(drafter_file(target, "q8_0"), lag, **SIZES | options)

    return start


@pytest.fixture(autouse=True)
def cheap_rows(monkeypatch):
    """So that no test depends on the clock."""
    monkeypatch.setattr(StepCostModel, "observe", lambda *_: None)


def repetitive(plain, job, name, **options):
    """A prompt that holds some of its own continuation, on which n-grams are right for a while."""
    start = text(name, 12)
    reply = job(plain, start, max_tokens=30, cache_prompt=False, **options).wait().tokens
    return start + reply + start + reply[:2]


@every_setup
@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_two_turns_are_those_without_drafts(plain, drafting, job, setup, sampling):
    def turns(engine):
        first = job(engine, prompt, max_tokens=70, **sampling).wait()
        return first, job(engine, [*prompt, *first.tokens, 7, 7], max_tokens=70, **sampling).wait()

    prompt = repetitive(plain(setup[0]), job, str(sampling), **sampling)
    first, second = turns(drafting(*setup))
    wanted = turns(plain(setup[0]))
    assert [outcome(first), outcome(second)] == list(map(outcome, wanted))
    assert second.last.cached == len(prompt) + 69
    accepted = first.last.accepted + second.last.accepted
    drafted = first.last.drafted + second.last.drafted
    assert (40 if "draft" in setup[1] else 3) < accepted < drafted


@every_setup
def test_a_crowd_with_grammars_endings_hang_ups_and_preemption(plain, drafting, job, setup):
    rng = random.Random(str(setup))
    alone = plain(setup[0])
    engine = drafting(*setup)
    cases = []
    for _ in range(16):
        known = cases[-1][0] + cases[-1][2].tokens if cases and rng.random() < 0.5 else []
        prompt = known[-rng.choice([150, 40]) :] + text(rng.random(), rng.randint(1, 40))
        options = rng.choice([GREEDY, SAMPLED]) | {"max_tokens": rng.randint(1, 90)}
        options |= rng.choice([{}, {"repeat_penalty": 1.3}, {"dry_multiplier": 2, "dry_allowed_length": 1}])
        options["logit_bias"] = ((min(alone.model.tokenizer.end_ids), rng.choice([0, 9.0, 12.0])),)
        grammar = rng.choice([lambda: None, Parity, functools.partial(Parity, rng.randint(1, 30))])
        cold = job(alone, prompt, grammar(), cache_prompt=False, **options).wait()
        cases.append((prompt, options, cold, grammar, rng.choice([0, 0, 0, rng.randint(1, 20)])))
    prompt = repetitive(alone, job, "crowd", **GREEDY)
    options = GREEDY | {"max_tokens": 40}
    cases.append((prompt, options, job(alone, prompt, **options).wait(), lambda: None, 0))

    with compilations() as compiled:
        before = engine.statistics().accepted_tokens
        jobs = [
            job(engine, prompt, grammar(), hang_up_after(count), **options)
            for prompt, options, _, grammar, count in cases
        ]
        for each, (_, _, cold, _, count) in zip(jobs, cases, strict=True):
            got = outcome(each.wait())
            assert got == (outcome(cold)[: len(got)] if count else outcome(cold))
        assert_all_came_back(engine, job)
        # Whatever each reply left in the cache, however it ended, is right.
        for each, (prompt, *_) in zip(jobs, cases, strict=True):
            later = [*prompt, *each.tokens, 7][:250]
            warm, cold = (
                job(e, later, max_tokens=4, cache_prompt=e is engine, **GREEDY).wait() for e in (engine, alone)
            )
            assert outcome(warm) == outcome(cold)
    assert compiled == [] and engine.statistics().accepted_tokens > before


@pytest.mark.parametrize("setup", SETUPS[:2])
def test_preempted_replies_go_on_with_drafts(plain, drafting, job, setup):
    wanted = [outcome(job(plain(setup[0]), text(seed, 9), max_tokens=150, **SAMPLED).wait()) for seed in range(3)]
    jobs = [job(drafting(*setup), text(seed, 9), max_tokens=150, **SAMPLED) for seed in range(3)]
    assert [outcome(each.wait()) for each in jobs] == wanted and any(each.sequence.preemptions for each in jobs)
    assert all(each.last.accepted > 75 for each in jobs)


@pytest.mark.parametrize("setup", SETUPS[:2])
@pytest.mark.parametrize("length", range(1, 9))
def test_every_length_with_a_rejection_at_every_depth(plain, drafting, job, setup, length, monkeypatch):
    engine = drafting(*setup)
    (drafter,) = engine._core.executor.draft_manager.model_drafters
    monkeypatch.setattr(drafter, "_lengths", drafter._lengths._replace(max=length))
    runs = set()
    record = drafter.record_acceptance
    monkeypatch.setattr(drafter, "record_acceptance", lambda *each: (runs.add(each[1:]), record(*each)))
    for seed in range(20):
        options = (GREEDY, SAMPLED)[seed % 2] | {"max_tokens": 200, "repeat_penalty": 1.1}
        got, wanted = (job(each, text(seed, 20), **options).wait() for each in (engine, plain(setup[0])))
        assert outcome(got) == outcome(wanted)
        if seed and runs >= {(length, accepted) for accepted in range(length + 1)}:
            return
    pytest.fail(f"only {sorted(runs)} were seen")


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup", [each for each in (MTP, *OTHERS) if each[1].startswith("draft") and "," not in each[1]]
)
def test_a_cache_hit_brings_the_drafters_memory(drafting, job, setup, monkeypatch):
    """Equal replies would not show a drafter that has lost its place, so this compares the drafters' logits."""
    engine = drafting(*setup)
    prompt = text("hit", 50)
    seen = []
    sample_drafts = Sampler.sample_drafts
    later = [*prompt, *job(engine, prompt, max_tokens=45, **SAMPLED).wait().tokens]
    for seed in range(3):  # these swap it out to the host
        job(engine, text(seed, 200), max_tokens=1).wait()
    monkeypatch.setattr(
        Sampler, "sample_drafts", lambda *each: (seen.append(np.array(each[1])[0]), sample_drafts(*each))[1]
    )
    assert job(engine, later, max_tokens=20, **SAMPLED).wait().last.cached == 94
    warm = seen[:]
    seen[:] = []
    job(engine, later, max_tokens=20, cache_prompt=False, **SAMPLED).wait()
    assert len(warm) > 10
    np.testing.assert_allclose(warm, seen, atol=1e-3)


@pytest.mark.slow
def test_an_accelerator_drafts_and_verifies_before_it_reads(drafting, job, monkeypatch):
    sampler = (Sampler, "sample_drafts"), (Sampler, "sample"), (SamplerOutput, "read")
    calls = record_calls(monkeypatch, (ModelRunner, "forward"), (ModelRunner, "commit"), *sampler)
    job(drafting(*OVERLAPPED_MTP), text(0, 5), max_tokens=100, cache_prompt=False, **GREEDY).wait()
    assert calls[:50] == ["forward", "sample", *(["sample_drafts"] * 8 + ["forward", "sample", "commit", "read"]) * 4]


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_a_floor_on_confidence_and_on_length(plain, drafting, job, lag, monkeypatch):
    engine = drafting(*MTP[:3], lag, spec_draft_p_min=0.3, spec_draft_n_min=2)
    lengths = set()
    monkeypatch.setattr(
        engine._core.executor.draft_manager.model_drafters[0],
        "record_acceptance",
        lambda _, length, __: lengths.add(length),
    )
    got, wanted = ([job(e, text(i, 9), max_tokens=60, **SAMPLED) for i in range(3)] for e in (engine, plain("hybrid")))
    assert [outcome(each.wait()) for each in got] == [outcome(each.wait()) for each in wanted]
    assert min(lengths) == 2 and len(lengths) > 3


@pytest.mark.slow
def test_the_reference_verifies_with_both_of_its_samplers(engine_for, drafter_file, job, monkeypatch):
    def replies(**options):
        engine = engine_for(drafter_file("hybrid-mtp"), 1, ctx_size=128, ubatch_size=12, parallel=3, **options)
        kinds = [SAMPLED | {"repeat_penalty": 1.3}, SAMPLED | {"top_k": 0, "typical_p": 0.9}, GREEDY]
        jobs = [job(engine, text(i, 5), max_tokens=20, **kind) for i, kind in enumerate(kinds)]
        return [each.wait().tokens for each in jobs], [each.last.accepted for each in jobs]

    wanted, _ = replies()
    monkeypatch.setenv("JINFER_KERNELS", "reference")
    tokens, accepted = replies(spec_type="draft-mtp", spec_draft_n_max=3)
    assert tokens == wanted and min(accepted) > 3
