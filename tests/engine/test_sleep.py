"""Sleeping and waking."""

import contextlib
import ctypes
import gc
import random
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import psutil
import pytest

import jinfer
from jinfer.backends import cpu
from jinfer.distributed.startup import lead
from jinfer.engine import resources
from jinfer.errors import BusyError, JinferError, RequestError, UnavailableError
from jinfer.executor import executor, memory
from jinfer.options.engine import EngineOptions
from tests import drawings, tiny_vision
from tests.engine.restarts import FakeStore, Restarts
from tests.engine.support import compilations

pytestmark = pytest.mark.slow

PROMPT = range(5, 45)
SHORT = {"max_tokens": 6, "seed": 1, "ignore_eos": True}


def arrays():
    gc.collect()
    return {id(array): array for array in jax.live_arrays()}


@pytest.mark.parametrize(
    "placement",
    [{}, {"device": "CPU1,CPU2", "split_mode": "tensor", "n_gpu_layers": 2, "load_mode": "none"}],
    ids=["one device", "split and copied"],
)
def test_cycles_with_a_projector_and_mtp(drafter_file, vision_files, tmp_path, placement):
    model = tiny_vision.with_markers(drafter_file("hybrid-mtp"), tmp_path / "model.gguf")
    options = {"mmproj": str(vision_files()[1]), "image_max_tokens": 32, "spec_type": "draft-mtp", "parallel": 1}
    image = tmp_path / "image.png"
    drawings.discs(96, 64, 0).save(image)
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    others = arrays()
    with jinfer.LLM(model, spec_draft_n_max=2, ctx_size=256, threads=1, **options, **placement) as llm:
        engine = llm._engine
        plan = llm.plan
        first = llm.chat([{"role": "user", "content": parts}], logprobs=2, **SHORT)
        with compilations() as events:
            for _ in range(3):
                drafted = engine.statistics().draft_tokens
                assert engine.image_cache._tiles
                engine.sleep()
                assert not engine.image_cache._tiles
                assert engine.is_sleeping and not [array.shape for key, array in arrays().items() if key not in others]
                assert not [each.path for each in psutil.Process().memory_maps() if each.path == str(model)]
                reply = llm.chat([{"role": "user", "content": parts}], logprobs=2, **SHORT)
                assert (reply.token_ids, reply.logprobs) == (first.token_ids, first.logprobs)
                assert not engine.is_sleeping and engine.plan is plan and engine.statistics().draft_tokens > drafted
        assert [event for event in events if "trace" not in event] == []  # tracing for shapes compiles nothing


@pytest.fixture(scope="module", autouse=True)
def restarts(tiny_file, tmp_path_factory):
    return Restarts(shutil.copy(tiny_file("llama", "q8_0"), tmp_path_factory.mktemp("sleep")))


@pytest.fixture
def start(restarts):
    yield restarts.start
    restarts.close()


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def test_a_used_kv_cache_and_scratch_leave_memory(start, monkeypatch):
    engine = start()
    freed = []
    process = psutil.Process()
    monkeypatch.setattr(cpu, "free_scratch", lambda free=cpu.free_scratch: freed.append(free()))
    engine.sleep()

    def fill(awake):
        for array in awake.executor.runner.kv_caches[0].arrays:
            ctypes.memset(array.unsafe_buffer_pointer(), 1, array.nbytes)
        return sum(array.nbytes for array in awake.executor.runner.kv_caches[0].arrays)

    for _ in range(3):  # malloc moves large blocks into its arenas once it has seen them freed
        size = engine.call(fill)
        awake = process.memory_info().rss
        engine.sleep()
        assert awake - process.memory_info().rss > 0.9 * size > 1e7
    assert len(freed) == 4


def test_it_falls_asleep_while_it_is_polled_and_a_request_wakes_it(start, job):
    engine = start(sleep_idle_seconds=0.2)
    for _ in range(2):
        assert len(job(engine, PROMPT, **SHORT).wait().tokens) == 6
        until(lambda: engine.statistics() and engine.call(lambda awake: awake is None, wake=False))
        assert engine.statistics().running == engine.stalled_seconds == 0 and engine.is_sleeping
    assert engine.statistics().predicted_tokens == 12 and not engine.stopped


def test_it_does_not_fall_asleep_under_a_request(start, job):
    engine = start(sleep_idle_seconds=0.1)
    assert len(job(engine, PROMPT, watch=lambda _: time.sleep(0.05), **SHORT).wait().tokens) == 6


@pytest.mark.parametrize("lag", [0, 1])
def test_sleep_is_refused_under_an_open_request_but_not_under_a_cancelled_one(start, job, lag):
    engine = start(lag)
    store = FakeStore(engine)
    endless = job(engine, PROMPT, ignore_eos=True)
    with pytest.raises(BusyError, match=r"requests are open \(1 now\)"):
        engine.sleep()
    endless.hang_up()
    engine.sleep()
    engine.sleep()
    assert engine.is_sleeping and not engine._input_queue._open
    engine.wake()
    engine.wake()
    endless = job(engine, PROMPT, ignore_eos=True)
    until(lambda: endless.tokens)
    engine.close()
    assert store.calls == ["detach", "attach", "detach"] and "closed" in str(endless.wait().last)


def test_races_between_sleep_wake_requests_and_close(start, job):
    engine = start()
    expected = job(engine, PROMPT, **SHORT).wait().tokens
    sleeps = []

    def ask():
        asked = job(engine, PROMPT, **SHORT).wait()
        if isinstance(asked.last, JinferError):
            raise asked.last
        assert asked.tokens == expected

    def repeat(action):
        with pytest.raises(UnavailableError, match="closed"):
            while True:
                with contextlib.suppress(BusyError):
                    action()
                time.sleep(random.uniform(0, 0.03))

    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(repeat, each) for each in (ask, ask, engine.wake, lambda: sleeps.append(engine.sleep()))]
        try:
            until(lambda: len(sleeps) >= 5 and engine.statistics().predicted_tokens > 60)
        finally:
            engine.close()
        for run in runs:
            run.result(60)
    assert not engine.is_sleeping


def test_several_hosts_refuse_the_flag_and_the_call(start):
    with pytest.raises(RequestError, match=r"several hosts cannot sleep.*--sleep-idle-seconds"):
        lead(None, (None, EngineOptions(sleep_idle_seconds=60), None, None))
    with mock.patch("jax.process_count", return_value=2):
        engine = start()
    with pytest.raises(RequestError, match="several hosts cannot sleep"):
        engine.sleep()
    assert not (engine.is_sleeping or engine.stopped)


def test_an_error_of_a_call_goes_to_its_caller(start):
    engine = start()
    with pytest.raises(FileNotFoundError):
        engine.call(lambda _: engine.plan.header.path.with_name("absent").stat())
    with pytest.raises(JinferError, match="cannot wait for itself"):
        engine.call(lambda _: engine.sleep())
    assert engine.call(lambda _: threading.current_thread().name) == "jinfer-engine"


def assert_it_wakes_only_later(engine, job, trouble, message):
    expected = job(engine, PROMPT, **SHORT).wait().tokens
    engine.sleep()
    others = arrays()
    with trouble:
        for waiting in [job(engine, PROMPT, **SHORT) for _ in range(2)]:
            assert isinstance(waiting.wait().last, UnavailableError) and re.search(message, str(waiting.last))
        with pytest.raises(UnavailableError, match=f"the model cannot wake: .*{message}"):
            engine.wake()
    assert engine.is_sleeping and arrays().keys() <= others.keys() and engine.statistics().queued == 0
    assert job(engine, PROMPT, **SHORT).wait().tokens == expected


def test_memory_that_another_program_has_taken(start, job):
    taken = mock.patch.object(memory, "free_host_bytes", return_value=3 << 20)
    assert_it_wakes_only_later(start(), job, taken, r"needs \d+ MiB on CPU, where another program has left only 3$")


def test_an_allocation_that_fails_halfway(start, job):
    def too_much(*_):
        jax.numpy.zeros(1 << 50, "uint8").block_until_ready()

    assert_it_wakes_only_later(start(), job, mock.patch.object(executor, "Sampler", too_much), "memory has run out")


@pytest.mark.parametrize("when", ["removed", "replaced", "replaced while it loads"])
def test_a_file_that_changes_while_it_sleeps(restarts, start, job, when):
    path = Path(restarts.path)
    kept = Path(restarts.path).with_suffix(".kept")
    load = resources.load_weights
    other = path.read_bytes()[:-64] + bytes(64)

    def change():
        path.rename(kept)
        if when != "removed":
            path.write_bytes(other)

    @contextlib.contextmanager
    def changed():
        with mock.patch.object(resources, "load_weights", lambda *arguments: change() or load(*arguments)):
            if when != "replaced while it loads":
                change()
            yield
        kept.replace(path)

    cause = "No such file" if when == "removed" else "the file has changed"
    assert_it_wakes_only_later(start(), job, changed(), f"{path}: {cause}")
