"""A grammar mask that is late delays only its own request, and changes no output."""

import random
import threading
from unittest import mock

import pytest

from jinfer.engine import masks
from jinfer.engine.scheduler import Scheduler
from jinfer.errors import RequestError
from jinfer.executor.speculative.costs import StepCostModel
from tests.engine.support import GREEDY, SAMPLED, Parity, assert_all_came_back, outcome, text
from tests.engine.test_speculation import SIZES

PROMPT = text("late", 20)
OPTIONS = SAMPLED | {"max_tokens": 30, "ignore_eos": True}
MTP = {"spec_type": "draft-mtp", "spec_draft_n_max": 3}
DRAFT_MODEL = {"spec_type": "draft-simple", "spec_draft_n_max": 3}


class Gated(Parity):
    """A grammar whose mask waits at a gate once, when the reply has `length` tokens or more. Then it may fail."""

    def __init__(self, length, error=None):
        super().__init__()
        self.length = length
        self.error = error
        self.reached = threading.Event()
        self.gate = threading.Event()

    def allowed(self, drafts):
        if len(self.tokens) >= self.length and not self.reached.is_set():
            self.reached.set()
            assert self.gate.wait(60)
        if self.error and self.reached.is_set():
            raise self.error
        return super().allowed(drafts)


class Unpunctual(Parity):
    """A grammar whose masks are late at random: such a one waits until the engine has postponed its sequence."""

    def __init__(self, rng):
        super().__init__()
        self.rng = random.Random(rng.random())
        self.postponed = threading.Semaphore(0)

    def allowed(self, drafts):
        if self.rng.random() < 0.3:
            assert self.postponed.acquire(timeout=60)
        return super().allowed(drafts)


@pytest.fixture(scope="module")
def plain(engine_for, drafter_file):
    return engine_for(drafter_file("hybrid", "q8_0"), **SIZES)


@pytest.fixture(
    scope="module",
    params=[
        "plain",
        "overlapped MTP",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("overlapped", "MTP", "draft model")),
    ],
)
def engine(request, plain, engine_for, drafter_file):
    """All have recurrent state, which cannot be rewound."""
    if request.param == "plain":
        return plain
    options = MTP if "MTP" in request.param else {}
    if request.param == "draft model":
        options = DRAFT_MODEL | {"model_draft": drafter_file("small-hybrid")}
    lag = int("overlapped" in request.param)
    return engine_for(drafter_file("hybrid-mtp", "q8_0"), lag, **SIZES | options)


@pytest.fixture(autouse=True)
def without_the_clock(monkeypatch):
    monkeypatch.setattr(StepCostModel, "observe", lambda *_: None)
    monkeypatch.setattr(masks, "_FAST_SECONDS", 60)


@pytest.mark.parametrize("length", [0, 7])
def test_another_request_runs_to_its_end_while_a_mask_is_stuck(plain, engine, job, length):
    expected = job(plain, PROMPT, Parity(), **OPTIONS).wait()
    grammar = Gated(length)
    stuck = job(engine, PROMPT, grammar, **OPTIONS)
    assert grammar.reached.wait(60)
    other = job(engine, PROMPT, Parity(), **OPTIONS).wait()
    assert outcome(other) == outcome(expected) and stuck.tokens == grammar.tokens
    grammar.gate.set()
    assert outcome(stuck.wait()) == outcome(expected)
    assert_all_came_back(engine, job)


def test_drafts_resume_once_the_masks_are_fast_again(engine, job, monkeypatch):
    grammar = Gated(0)
    stuck = job(engine, PROMPT, grammar, **OPTIONS)
    assert grammar.reached.wait(60)
    engine.call(lambda _: None)  # it returns only after the step has given up on the mask
    for name in "_LONE_WAIT_SECONDS", "_SLOW_WAIT_SECONDS":
        monkeypatch.setattr(masks, name, 60)
    grammar.gate.set()
    assert (stuck.wait().last.drafted > 0) == bool(engine.plan.drafters)


@pytest.mark.parametrize("length", [0, 7])
def test_a_late_error_ends_only_its_own_request(engine, job, length):
    grammar = Gated(length, RequestError("no way"))
    stuck = job(engine, PROMPT, grammar, **OPTIONS)
    assert grammar.reached.wait(60)
    engine.call(lambda _: None)
    grammar.gate.set()
    assert str(stuck.wait().last) == "no way"
    assert_all_came_back(engine, job)


@pytest.mark.parametrize("length", [0, 7])
def test_a_stuck_request_can_be_cancelled_and_leaves_a_sound_cache_and_no_thread(plain, engine, job, length):
    before = set(threading.enumerate())
    prompt = text(f"cancelled {length}", 20)
    grammar = Gated(length)
    stuck = job(engine, prompt, grammar, **OPTIONS)
    assert grammar.reached.wait(60)
    (worker,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "jinfer-grammar")
    stuck.hang_up()
    assert_all_came_back(engine, job)
    later = [*prompt, *stuck.tokens, 7]
    warm = job(engine, later, max_tokens=3, **GREEDY).wait()
    cold = job(plain, later, max_tokens=3, cache_prompt=False, **GREEDY).wait()
    assert outcome(warm) == outcome(cold) and warm.last.cached >= len(later) - 2
    grammar.gate.set()
    worker.join(60)
    assert not worker.is_alive()


def test_a_stuck_request_can_be_preempted(plain, engine, job):
    options = OPTIONS | {"max_tokens": 230}  # which fills the KV cache
    older_grammar = Gated(1)
    older = job(engine, text("older", 20), older_grammar, **options)
    assert older_grammar.reached.wait(60)
    grammar = Gated(7)
    stuck = job(engine, PROMPT, grammar, **OPTIONS)
    assert grammar.reached.wait(60)
    older_grammar.gate.set()
    assert len(older.wait().tokens) == 230 and stuck.sequence.preemptions > 0
    grammar.gate.set()
    assert outcome(stuck.wait()) == outcome(job(plain, PROMPT, Parity(), **OPTIONS).wait())


def test_a_crowd_with_late_masks_gets_the_replies_of_punctual_ones(plain, engine, job, monkeypatch):
    rng = random.Random(0)
    cases = []
    for _ in range(9):
        prompt = text(rng.random(), rng.randint(1, 100))
        options = rng.choice([GREEDY, SAMPLED]) | rng.choice([{}, {"dry_multiplier": 2, "dry_allowed_length": 1}])
        options["max_tokens"] = rng.randint(1, 30)
        options["logit_bias"] = ((min(plain.model.tokenizer.end_ids), rng.choice([0, 9.0])),)
        cases.append((prompt, options, job(plain, prompt, Parity(), cache_prompt=False, **options).wait()))
    recomputed = set()
    postpone = Scheduler.postpone

    def spy(scheduler, sequence, recompute):
        postpone(scheduler, sequence, recompute)
        recomputed.add(recompute)
        sequence.request.grammar.postponed.release()

    monkeypatch.setattr(Scheduler, "postpone", spy)
    jobs = [job(engine, prompt, Unpunctual(rng), **options) for prompt, options, _ in cases]
    assert [outcome(each.wait()) for each in jobs] == [outcome(expected) for _, _, expected in cases]
    assert recomputed == {False, bool(engine.plan.drafters)}
    assert_all_came_back(engine, job)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_closing_waits_for_a_late_mask(engine_for, job, is_cancelled):
    """A thread that is inside llguidance when the interpreter exits crashes the process."""
    engine = engine_for("llama", ctx_size=64, parallel=1)
    before = set(threading.enumerate())
    grammar = Gated(0)
    stuck = job(engine, PROMPT, grammar, **OPTIONS)
    assert grammar.reached.wait(60)
    (worker,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "jinfer-grammar")
    if is_cancelled:
        stuck.hang_up()
        assert_all_came_back(engine, job)
    close = masks.MaskWorkers.close

    def open_the_gate_soon(workers):
        threading.Timer(0.5, grammar.gate.set).start()
        close(workers)

    with mock.patch.object(masks.MaskWorkers, "close", open_the_gate_soon):
        engine.close()
    assert not worker.is_alive()


def test_the_garbage_collector_can_close_an_engine_on_a_mask_thread(engine_for, job):
    engine = engine_for("llama", ctx_size=64, parallel=1)
    grammar = mock.Mock(allowed=lambda _: [engine.close()])
    assert "closed" in str(job(engine, PROMPT, grammar, **OPTIONS).wait().last)
    engine._loop.thread.join(60)
    assert not engine._loop.thread.is_alive()
