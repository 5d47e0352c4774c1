"""No token and no save comes from a file that has changed under the engine."""

import os
import shutil
import time

import pytest

import jinfer
from jinfer.errors import ModelError, UnavailableError
from jinfer.executor.weights import load_planned
from jinfer.kv_cache.disk.directory import ENTRIES_DIRECTORY
from jinfer.loading import build_engine
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.weights.fingerprint import fingerprint
from jinfer.weights.header import read_header
from tests.engine.restarts import Restarts

PROMPT = list(range(40))
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def restarts(tiny_file, tmp_path_factory):
    return Restarts(shutil.copy(tiny_file("qwen3", "q8_0"), tmp_path_factory.mktemp("live")))


@pytest.fixture
def live(restarts, tiny_file):
    """The path of the model that `restarts` runs, with its first content."""
    path = restarts.plan.header.path
    path.unlink(missing_ok=True)
    shutil.copy(tiny_file("qwen3", "q8_0"), path)
    yield path
    restarts.close()


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-2048, os.SEEK_END)
        file.write(bytes(2048))


def overwrite_and_keep_the_time(path):
    status = path.stat()
    overwrite(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(path):
    os.truncate(path, 100)


@pytest.mark.parametrize("change", [overwrite, overwrite_and_keep_the_time, cut_short])
def test_an_idle_engine_stops_and_saves_nothing(restarts, live, job, tmp_path, change):
    engine = restarts.start(slot_save_path=str(tmp_path))
    job(engine, PROMPT, **GREEDY).wait()
    engine.call(lambda _: change(live))
    deadline = time.monotonic() + 30
    while not engine.stopped and time.monotonic() < deadline:
        time.sleep(0.01)
    with pytest.raises(UnavailableError, match=f"^{live}: the file has changed"):
        job(engine, PROMPT, **GREEDY)
    engine.close()
    assert not list((tmp_path / ENTRIES_DIRECTORY).iterdir())


@pytest.mark.parametrize("lag", [0, 1])
def test_the_tokens_of_a_step_that_the_change_may_have_reached_are_dropped(restarts, live, job, monkeypatch, lag):
    engine = restarts.start(lag)
    forward = engine._core.executor.runner.forward
    monkeypatch.setattr(engine._core.executor.runner, "forward", lambda *given: overwrite(live) or forward(*given))
    asked = job(engine, PROMPT[:8], **GREEDY).wait()
    assert asked.tokens == [] and str(asked.last).startswith(f"{live}: the file has changed")


def test_a_shutdown_right_after_the_change_saves_nothing(restarts, live, job, tmp_path):
    engine = restarts.start(slot_save_path=str(tmp_path))
    job(engine, PROMPT, **GREEDY).wait()
    overwrite(live)
    engine.close()
    assert "the file has changed" in engine.failure and not list((tmp_path / ENTRIES_DIRECTORY).iterdir())


def test_a_link_a_chmod_and_a_rename_over_it_are_no_change(restarts, live, job):
    engine = restarts.start()
    before = job(engine, PROMPT, **GREEDY).wait().tokens
    live.with_suffix(".link").hardlink_to(live)
    live.chmod(0o600)
    other = live.with_suffix(".new")
    other.write_bytes(b"another model")
    other.replace(live)
    assert job(engine, PROMPT, cache_prompt=False, **GREEDY).wait().tokens == before and len(before) == 8


def test_weights_that_were_read_into_memory_do_not_mind(restarts, live, job):
    engine = build_engine(restarts.plan, ModelOptions(model=str(live), threads=1, load_mode="none"))
    before = job(engine, PROMPT, **GREEDY).wait().tokens
    cut_short(live)
    assert job(engine, PROMPT, cache_prompt=False, **GREEDY).wait().tokens == before and len(before) == 8
    engine.close()


def test_a_change_during_the_start_ends_it(restarts, live):
    def load(*arguments):
        overwrite(live)
        return load_planned(*arguments)

    with pytest.raises(ModelError, match="the file has changed"):
        build_engine(restarts.plan, ModelOptions(model=str(live), threads=1), EngineOptions(), load)


def test_an_edit_between_the_fingerprints_samples_is_a_miss(restarts, live, job, tmp_path):
    def cached_after_a_restart():
        engine = restarts.start(slot_save_path=str(tmp_path))
        cached = job(engine, PROMPT, **GREEDY).wait().last.cached
        engine.close()
        return cached

    assert [cached_after_a_restart(), cached_after_a_restart()] == [0, 39]
    original = live.read_bytes()
    sampled = fingerprint(read_header(live))
    with live.open("r+b") as file:
        file.seek(read_header(live).tensors["token_embd.weight"].offset + 5000)
        file.write(bytes(680))
    assert fingerprint(read_header(live)) == sampled and cached_after_a_restart() == 0
    live.write_bytes(original)
    assert cached_after_a_restart() == 39


def test_the_pure_function_names_a_file_that_was_written_to(tiny_file, tmp_path):
    path = tmp_path / "live.gguf"
    data = tiny_file("qwen3", "q8_0").read_bytes()
    path.write_bytes(data)
    model = jinfer.load(path, threads=1)
    path.write_bytes(data[:-64] + bytes(64))
    with pytest.raises(jinfer.ModelError, match=r"live\.gguf: the file has changed"):
        model.apply(model.params, [1, 2])
