"""Overlap scheduling, in which an accelerator dispatches a step before it reads the last, against the plain loop."""

import random

import numpy as np
import pytest

from jinfer.devices.devices import Device, Machine
from jinfer.engine import masks
from jinfer.errors import RequestError
from jinfer.executor.model_runner import ModelRunner
from jinfer.executor.sampler import Sampler, SamplerOutput
from jinfer.options.engine import EngineOptions
from jinfer.planner.fitting import make_plan
from tests.engine.support import assert_all_came_back, compilations, hang_up_after, record_calls, text

CONTEXT = 192
SIZES = {"ctx_size": CONTEXT, "ubatch_size": 24, "parallel": 3}
SAMPLED = {"seed": 3, "temperature": 1.5, "repeat_penalty": 1.2, "logprobs": 3}


@pytest.fixture(scope="module", params=[pytest.param("qwen3", marks=pytest.mark.slow), "qwen35moe"])
def engines(request, engine_for):
    """The plain one, and the overlapped one."""
    return [engine_for(request.param, lag, **SIZES) for lag in (0, 1)]


class Script:
    """A grammar that allows only the given tokens, one after the other; None allows all, and an error is raised."""

    def __init__(self, *tokens):
        self.tokens = tokens
        self.accepted = []

    def allowed(self, drafts):
        token = self.tokens[len(self.accepted)]
        if isinstance(token, Exception):
            raise token
        if token is None:
            return [None]
        is_allowed = np.arange(token + 32 - token % 32) == token
        return [np.packbits(is_allowed, bitorder="little").view(np.int32)]

    def accept(self, token):
        self.accepted.append(token)


def test_only_an_accelerator_has_a_lag(engines):
    host, gpu = (Device(name, name == "CPU", 1 << 34) for name in ("CPU", "CUDA0"))
    machines = Machine((), host), Machine((gpu,), host)
    assert [make_plan(engines[0].model.header, machine, EngineOptions()).lag for machine in machines] == [0, 1]


@pytest.mark.parametrize("length", [20, 30, 31, 32, 63])
@pytest.mark.parametrize("ending", ["end token", "grammar's end", "max_tokens", "context"])
def test_two_turns_are_those_of_the_plain_loop(engines, job, length, ending):
    end = min(engines[0].model.tokenizer.end_ids)
    prompt = text(f"{length}{ending}", CONTEXT - length // 10 if ending == "context" else length)

    def turns(engine):
        options = {
            "end token": {"logit_bias": ((end, 3.0),), "top_k": 0, "max_tokens": 100},
            "grammar's end": {"grammar": Script(None, end)},
            "max_tokens": {"max_tokens": 2, "ignore_eos": True},
            "context": {"ignore_eos": True},
        }[ending]
        first = job(engine, prompt, **SAMPLED | options).wait()
        assert first.last.finish_reason == ("stop" if "end" in ending else "length")
        known = prompt + first.tokens
        # With the reply's last token and without it: a step that ran on past the end would serve only the former.
        later = [known[:-1]] if ending == "context" else [[*known[:-1], 7, 7], [*known, 7]]
        seconds = [job(engine, each, max_tokens=2, **SAMPLED).wait() for each in later]
        assert ending == "context" or [each.last.cached for each in seconds] == [len(known) - 1] * 2
        return [each.essence for each in (first, *seconds)]

    assert turns(engines[1]) == turns(engines[0])
    assert_all_came_back(engines[1], job)


@pytest.mark.parametrize("seed", range(3))
def test_a_crowd_with_hang_ups_and_preemption_gets_lone_cold_replies(engines, job, seed):
    rng = random.Random(seed)
    plain, overlapped = engines
    cases = []
    bias = ((min(plain.model.tokenizer.end_ids), 1.0),)
    for _ in range(24):
        known = rng.choice(cases)[0] + rng.choice(cases)[2].tokens if cases else []
        known = cases[-1][0] + cases[-1][2].tokens if cases and rng.random() < 0.4 else known[: rng.randint(0, 40)]
        prompt = known[:110] + text(rng.random(), rng.randint(1, 30))
        options = SAMPLED | {"max_tokens": rng.randint(1, 90), "logit_bias": bias, "dry_multiplier": rng.choice([0, 2])}
        options["ignore_eos"] = rng.random() < 0.6
        cold = job(plain, prompt, cache_prompt=False, **options).wait()
        cases.append((prompt, options, cold, rng.choice([0, 0, rng.randint(1, 8)])))

    with compilations() as compiled:
        jobs = [job(overlapped, prompt, watch=hang_up_after(count), **options) for prompt, options, _, count in cases]
        for each, (_, _, cold, count) in zip(jobs, cases, strict=True):
            got, wanted = ([(event.logprob, event.finish_reason) for event in j.essence] for j in (each.wait(), cold))
            assert got == (wanted[: len(got)] if count else wanted)
        assert_all_came_back(overlapped, job)
    assert compiled == [] and any(each.sequence.preemptions for each in jobs)


def test_a_reply_that_is_cut_off_stops_at_once_and_leaves_its_state(engines, job):
    for lag, engine in enumerate(engines):
        prompt = text("cut", 40)
        options = SAMPLED | {"ignore_eos": True}
        cut = job(engine, prompt, watch=lambda job: len(job.tokens) == 5 and job.hang_up(), **options).wait()
        assert_all_came_back(engine, job)
        assert len(cut.tokens) == 5 + lag
        warm, cold = (
            job(engine, [*prompt, *cut.tokens, 7], max_tokens=2, cache_prompt=uses_cache, **options).wait()
            for uses_cache in (True, False)
        )
        assert warm.last.cached == 44 + lag and warm.last.logprob == cold.last.logprob


@pytest.mark.parametrize(
    ("lag", "constrained", "step"),
    [(0, False, "forward sample read"), (1, False, "forward sample read"), (1, True, "forward read allowed sample")],
)
def test_the_order_of_dispatching_and_reading(engines, job, monkeypatch, lag, constrained, step):
    methods = (ModelRunner, "forward"), (Sampler, "sample"), (SamplerOutput, "read"), (Script, "allowed")
    calls = record_calls(monkeypatch, *methods)
    monkeypatch.setattr(masks, "_LONE_WAIT_SECONDS", 60)
    job(engines[lag], [1], Script(*[None] * 5) if constrained else None, max_tokens=5, ignore_eos=True).wait()
    first = ["forward", "allowed", "sample"] if constrained else ["forward", "sample"]
    assert calls == ([*first, *step.split() * 4, "read"] if lag else step.split() * 5)


@pytest.mark.parametrize("lag", [0, 1])
def test_a_grammar_constrains_and_fails_only_its_own_request(engines, job, lag):
    engine = engines[lag]
    options = SAMPLED | {"max_tokens": 6, "ignore_eos": True}
    alone = job(engine, [5], **options).wait().tokens
    grammars = [Script(9, None, 200, 31, 32, 63), Script(9, RequestError("no way")), None]
    grammars.append(Script(9, min(engine.model.tokenizer.end_ids)))
    constrained, broken, free, banned = [
        each.wait() for each in [job(engine, [5], grammar, **options) for grammar in grammars]
    ]
    assert constrained.tokens[2:] == [200, 31, 32, 63] and grammars[0].accepted == constrained.tokens[:5]
    assert (broken.tokens, str(broken.last)) == ([9], "no way") and free.tokens == alone
    assert banned.tokens == [9] and "bans every token" in str(banned.last)
    assert_all_came_back(engine, job)


@pytest.mark.slow
def test_the_reference_overlaps_with_both_of_its_samplers_in_one_step(engine_for, job, monkeypatch):
    def replies(lag):
        engine = engine_for("qwen35", lag, ctx_size=CONTEXT, ubatch_size=3, parallel=3)
        end = min(engine.model.tokenizer.end_ids)
        kinds = [{"logit_bias": ((end, 3.0),)}, {"top_k": 0, "typical_p": 0.9}, {"temperature": 0}]
        jobs = [job(engine, text(i, 5), max_tokens=20, **SAMPLED | kind) for i, kind in enumerate(kinds)]
        firsts = [each.wait().tokens for each in jobs]
        second = job(engine, [*text(0, 5), *firsts[0], 7], max_tokens=3, **SAMPLED).wait()
        assert firsts[0][-1] == end and second.last.cached == 4 + len(firsts[0])
        return [*firsts, second.tokens]

    monkeypatch.setenv("JINFER_KERNELS", "reference")
    assert replies(1) == replies(0)
