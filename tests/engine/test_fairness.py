"""The queue, hang-ups, prompt progress and statistics."""

import threading

import pytest

from jinfer.engine.request import PrefillEvent
from jinfer.errors import BusyError

ENDLESS = {"ignore_eos": True, "cache_prompt": False}


@pytest.fixture(scope="module")
def engine(engine_for):
    return engine_for("qwen3", ctx_size=4096, ubatch_size=64, parallel=2)


class Gate:
    """Holds the engine's thread at a job's nth event."""

    def __init__(self, count):
        self._count = count
        self._reached = threading.Event()
        self._open = threading.Event()

    def __call__(self, job):
        if len(job.events) == self._count:
            self._reached.set()
            self._open.wait(60)

    def __enter__(self):
        assert self._reached.wait(60)

    def __exit__(self, *_):
        self._open.set()


def test_the_queue_is_bounded_and_a_hang_up_frees_its_place_at_once(engine, job, monkeypatch):
    monkeypatch.setattr(engine, "max_queue", 1)
    gate = Gate(3)
    first = job(engine, [1], watch=gate, max_tokens=9, **ENDLESS)
    with gate:
        second = job(engine, [2], max_tokens=9)
        gone = job(engine, [3])
        with pytest.raises(BusyError, match="the queue is full"):
            job(engine, [4])
        gone.hang_up()
        third = job(engine, [4], max_tokens=9)
        statistics = engine.statistics()
    assert (statistics.running, statistics.queued, statistics.pages_in_use) == (1, 2, 1)
    assert [(slot.prompt_tokens, slot.predicted_tokens) for slot in statistics.slots if slot] == [(1, 1)]
    assert all(each.wait().tokens for each in (first, second, third)) and gone.events == []


@pytest.mark.parametrize(("length", "events"), [(1000, 3), (5, 6)], ids=["prefill", "decode"])
def test_a_hang_up_gets_no_further_step(engine, job, length, events):
    gate = Gate(events)
    gone = job(engine, [1] * length, watch=gate, **ENDLESS)
    with gate:
        before = engine.statistics()
        other = job(engine, [2], max_tokens=3, **ENDLESS)
        gone.hang_up()
    other.wait()
    after = engine.statistics()
    assert len(gone.events) == events and (after.steps - before.steps, after.busy_slots - before.busy_slots) == (3, 3)
    assert (after.running, after.queued, after.pages_in_use) == (0, 0, 0)


def test_a_short_request_ends_while_a_long_prompt_has_hardly_begun(engine, job):
    seen = []
    gate = Gate(2)
    long = job(engine, [1] * 3000, watch=gate, max_tokens=1, **ENDLESS)
    with gate:
        short = job(engine, [2] * 100, watch=lambda _: seen.append(long.events[-1].processed), max_tokens=5, **ENDLESS)
    assert len(short.wait().tokens) == 5 and long.wait().tokens
    assert seen[0] < seen[-1] <= 64 * 9


def test_progress_and_counters(engine, job):
    job(engine, [9] * 70, max_tokens=1).wait()
    before = engine.statistics()
    reply = job(engine, [9] * 200, max_tokens=4, ignore_eos=True).wait()
    after = engine.statistics()
    progress = [event for event in reply.events if isinstance(event, PrefillEvent)]
    assert [(p.total, p.cached, p.processed) for p in progress] == [(200, 70, n) for n in (70, 134, 198, 200)]
    counted = {"prompt_tokens": 130, "cached_tokens": 70, "predicted_tokens": 4, "steps": 6, "busy_slots": 6}
    assert {name: getattr(after, name) - getattr(before, name) for name in counted} == counted
    assert after.prompt_seconds > before.prompt_seconds and after.predicted_seconds > before.predicted_seconds
    assert after.longest_sequence >= 204
