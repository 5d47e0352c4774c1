"""Compilation, memory, cancellation, failure and closing."""

import gc
import threading

import jax
import psutil
import pytest

import jinfer
from jinfer.executor.model_runner import ModelRunner
from tests.engine.support import compilations
from tests.lengths import context_of

pytestmark = pytest.mark.slow

ENDLESS = {"ignore_eos": True}


def test_nothing_compiles_after_the_start(tiny_file):
    with compilations() as events, jinfer.LLM(tiny_file("qwen2"), parallel=3) as llm:
        assert any("compile" in name for name in events)
        events.clear()
        for length in (1, 2, 4, 63, 64, 65, 300):
            llm.generate([[5] * length] * (length % 5 + 1), max_tokens=3, logprobs=length % 7, top_k=length)
            llm.logits([7] * length)
    assert events == []


def test_programs_are_cached_without_changing_the_users_settings(tiny_file, tmp_path, monkeypatch):
    monkeypatch.setenv("JINFER_CACHE", str(tmp_path))
    before = dict(jax.config.values)
    jinfer.LLM(tiny_file("llama"), ctx_size=77).close()
    assert list((tmp_path / "compiled").iterdir()) and dict(jax.config.values) == before


def test_the_kv_cache_is_never_copied_and_is_resident_only_where_used(tiny_file):
    resident = psutil.Process().memory_info().rss
    with jinfer.LLM(tiny_file("wide"), ctx_size=1 << 21, parallel=1) as llm:
        (kv_cache,) = llm._engine._core.executor.runner.kv_caches
        arrays = kv_cache.arrays
        assert sum(array.nbytes for array in arrays) > 1e9
        addresses = [array.unsafe_buffer_pointer() for array in arrays]
        llm.generate([1] * 100, max_tokens=5)
        assert [array.unsafe_buffer_pointer() for array in kv_cache.arrays] == addresses
        assert psutil.Process().memory_info().rss - resident < 3e8


def test_dropping_a_stream_frees_its_slot(tiny_file):
    with jinfer.LLM(tiny_file("llama"), **context_of(tiny_file("llama"), 1 << 20), parallel=1) as llm:
        for _ in range(20):
            next(llm.stream("a", **ENDLESS))
        assert len(llm.generate("a", max_tokens=2, **ENDLESS).token_ids) == 2


def test_closing_frees_the_kv_cache(tiny_file):
    before = {id(array) for array in jax.live_arrays()}
    with jinfer.LLM(tiny_file("qwen35")) as llm:
        llm.generate("a", max_tokens=2)
    assert {id(array) for array in jax.live_arrays()} <= before


def test_closing_ends_open_streams_and_later_calls(tiny_file):
    with jinfer.LLM(tiny_file("llama"), **context_of(tiny_file("llama"), 1 << 20)) as llm:
        stream = llm.stream("a", **ENDLESS)
        next(stream)
    for call in (lambda: list(stream), lambda: llm.generate("a")):
        with pytest.raises(jinfer.JinferError, match="closed"):
            call()


def test_a_forgotten_model_stops_its_thread_but_not_under_a_stream(tiny_file):
    before = set(threading.enumerate())
    stream = jinfer.LLM(tiny_file("llama")).stream("a", max_tokens=9, **ENDLESS)
    gc.collect()
    assert len(list(stream)) == 9
    gc.collect()
    assert set(threading.enumerate()) <= before


def test_a_failed_step_reaches_every_request(tiny_file, monkeypatch):
    with jinfer.LLM(tiny_file("llama")) as llm:
        monkeypatch.setattr(ModelRunner, "forward", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(jinfer.JinferError, match="the engine failed on CPU: ZeroDivisionError"):
                llm.generate(["a"] * 9)
