"""Injected faults: each stops the engine with its device and cause, and slowness is not taken for one."""

import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest

import jinfer
from jinfer.engine import resources, watchdog
from jinfer.engine.faults import suspects
from jinfer.errors import DeviceError, UnavailableError
from jinfer.executor import memory
from jinfer.executor.model_runner import StepTrace
from jinfer.frontend.scoring import logit_rows
from tests.edit import decoded, edited
from tests.engine.restarts import FakeStore, Restarts

slow = pytest.mark.slow

PROMPT = range(5, 25)
ENDLESS = {"ignore_eos": True}
GPUS = "CPU1 (PCI 0000:01:00.0)", "CPU2 (PCI 0000:02:00.0)"


@pytest.fixture(scope="module")
def restarts(tiny_file):
    return Restarts(tiny_file("llama", "q8_0"), device="CPU1,CPU2", tensor_split="1,1")


@pytest.fixture
def start(restarts):
    yield restarts.start
    restarts.close()


@pytest.fixture
def released():
    event = threading.Event()
    yield event
    event.set()


def spoil(engine, gpu, change):
    """From now on the last stage on that GPU passes its results through `change`."""
    mesh = engine.meshes[engine.plan.machine.devices[gpu],]
    stage = [stage for stage in engine._core.executor.runner.stages if stage.mesh is mesh][-1]
    run = stage.run

    def spoiled(*arguments):
        activations = run(*arguments)
        return dataclasses.replace(activations, hidden=change(activations.hidden))

    stage.run = spoiled


def on_device(action):
    """A program that does this as it runs. It is long enough for JAX not to wait for it."""

    def callback(x):
        action()
        return x

    def program(x):
        x += 0 * jax.numpy.linalg.matrix_power(jax.numpy.full((64, 64), x[0, 0] > np.inf, "float32"), 3).sum()
        return jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    return jax.jit(program)


def lose_the_gpu():
    raise OSError("CUDA_ERROR_ECC_UNCORRECTABLE")


def assert_stops(engine, job, beginning, cause):
    """Two requests have slots, and one is queued."""
    store = FakeStore(engine)
    gate = threading.Event()
    jobs = [job(engine, [first, *PROMPT], watch=lambda _: gate.wait(), **ENDLESS) for first in range(3)]
    gate.set()
    for each in jobs:
        assert isinstance(each.wait().last, UnavailableError) and str(each.last) == engine.stopped
    assert engine.stopped.startswith(beginning + ": ") and cause in engine.stopped and "\n" not in engine.stopped
    for later in (lambda: job(engine, PROMPT), engine.sleep, engine.wake):
        with pytest.raises(UnavailableError, match=cause):
            later()
    engine.close()
    assert store.calls == [] and engine.failure == engine.stopped


@slow
@pytest.mark.parametrize(("gpu", "lag"), [(0, 1), (1, 0)])
def test_a_device_error(start, job, gpu, lag):
    engine = start(lag)
    spoil(engine, gpu, on_device(lose_the_gpu))
    assert_stops(engine, job, f"the engine failed on {GPUS[gpu]}", "CUDA_ERROR_ECC_UNCORRECTABLE")


@slow
@pytest.mark.parametrize(("gpu", "lag"), [(0, 1), (1, 0)])
def test_a_step_that_hangs(start, job, released, gpu, lag):
    engine = start(lag, step_timeout=0.5)
    hangs = threading.Event()
    program = on_device(lambda: hangs.is_set() and released.wait())
    spoil(engine, gpu, lambda x: program(x) if len(x) > 2 else x)
    engine._loop.watchdog.seconds = 0  # while that compiles
    job(engine, range(9), max_tokens=1).wait()
    engine._loop.watchdog.seconds = 0.5
    hangs.set()
    assert_stops(engine, job, f"the engine hangs on {GPUS[gpu]}", "no progress for 0.5 s")
    assert engine._loop.thread.is_alive() and engine.stalled_seconds >= 0.5
    released.set()
    engine._loop.thread.join(60)
    assert not engine._loop.thread.is_alive() and engine._resources._conversations.calls == []


@slow
def test_a_failure_while_closing_is_told_from_a_clean_close(start):
    clean = start()
    failing = start()
    FakeStore(failing).detach = mock.Mock(side_effect=DeviceError("error 999"))
    for engine in clean, failing:
        engine.close()
    assert clean.stopped == failing.stopped and clean.failure is None and "error 999" in failing.failure


@slow
def test_a_wake_that_hangs(start, released, monkeypatch):
    engine = start()
    load = resources.load_weights
    engine.sleep()
    engine._loop.watchdog.seconds = 0.5
    monkeypatch.setattr(resources, "load_weights", lambda *arguments: released.wait() and load(*arguments))
    with pytest.raises(UnavailableError, match=r"hangs on .*0000:01:00.0.* or .*0000:02:00.0.*: waking"):
        engine.wake()


@slow
@pytest.mark.parametrize(("gpu", "lag"), [(0, 1), (1, 0)])
def test_values_that_are_not_finite(start, job, gpu, lag):
    engine = start(lag)
    spoil(engine, gpu, lambda x: x * np.float32(np.nan) if len(x) == 2 else x)  # in decoding
    assert_stops(engine, job, f"the engine failed on {GPUS[gpu]}", r"are not finite")


@slow
def test_bad_logits_from_sound_stages_are_the_heads(start, job):
    engine = start(lag=1)
    runner = engine._core.executor.runner
    logits = engine._core.executor.runner.logits
    runner.logits = lambda *arguments: logits(*arguments) * np.float32(np.inf)
    assert_stops(engine, job, f"the engine failed on {GPUS[1]}", "are not finite")


@slow
def test_a_driver_that_fails_at_a_wake(start):
    engine = start()
    engine.sleep()
    lost = mock.patch.object(memory, "free_bytes", side_effect=DeviceError("error 999"))
    with lost, pytest.raises(UnavailableError, match=r"failed on .*0000:01:00.0.*error 999; `jinfer doctor`"):
        engine.wake()
    assert engine.stopped


@slow
@pytest.mark.parametrize("length", [20, 1])  # one token runs in a decoding bucket
def test_a_bad_prefill_is_noticed_though_nothing_is_sampled_from_it(start, job, length):
    engine = start()
    spoil(engine, 1, lambda x: x * np.float32(np.inf))
    error = job(engine, PROMPT[:length], max_tokens=0).wait().last
    assert f"the hidden state at position {length - 1} is not finite" in str(error)


@slow
def test_a_files_bad_values_stop_the_engine_whoever_reads_the_logits(tiny_file, tmp_path):
    norm = decoded(tiny_file("llama"))["output_norm.weight"] * np.float32(np.nan)
    path = edited(tiny_file("llama"), tmp_path / "m.gguf", tensors={"output_norm.weight": norm})
    reason = r"failed on CPU: the logits at position 2 are not finite; .* file"
    with jinfer.LLM(path, warmup=False) as llm, pytest.raises(UnavailableError, match=reason):
        list(logit_rows(llm._engine, [1, 2, 3, 4], 2))


@pytest.mark.parametrize(
    ("way", "sound", "blamed"),
    [
        ("AB", "", "A"),
        ("AB", "A", "B"),
        ("AB", "AB", ""),
        ("ABABA", "", "AB"),
        ("ABABA", "B", "A"),
        ("HAHAB", "", "HA"),
    ],
)
def test_a_fault_is_traced_along_the_stages(way, sound, blamed):
    results = {mesh: jax.device_put(np.array(mesh in sound)) for mesh in way}
    assert suspects([StepTrace(1, list(way), results)], lambda result, _: bool(result)) == list(blamed)


@slow
def test_a_long_step_whose_kernels_go_on_is_no_hang(start, job):
    engine = start(step_timeout=0.5)
    runner = engine._core.executor.runner
    forward = engine._core.executor.runner.forward

    def dawdle(*arguments):
        for _ in range(40):
            time.sleep(0.025)
            runner.kv_caches[-1].read(0)
        return forward(*arguments)

    runner.forward = dawdle
    assert len(job(engine, PROMPT, max_tokens=1).wait().tokens) == 1 and not engine.stopped


def test_neither_rest_nor_waiting_for_a_disk_is_a_hang(monkeypatch):
    readings = []
    hung = threading.Event()

    def traffic():
        readings.append(hung.is_set())
        return min(max(len(readings), 29), 60) << 20

    monkeypatch.setattr(watchdog, "disk_traffic", traffic)
    monkeypatch.setattr(watchdog, "finished_calls", lambda: 0)  # an earlier test's last step may still run
    dog = watchdog.Watchdog(0.02, lambda: 1 if len(readings) >= 30 else None, hung.set)
    assert hung.wait(60) and 70 <= len(readings) <= 71
    dog.close()


@slow
def test_a_suspended_process_is_no_hang():
    script = f"""
import os, runpy, sys, types
sys.modules["jinfer.backends.registry"] = types.SimpleNamespace(finished_calls=int)
dog = runpy.run_path({watchdog.__file__!r})["Watchdog"](1, int, lambda: os._exit(3))
os.kill(os.getpid(), {signal.SIGSTOP})
dog.thread.join(0.25)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as child:
        os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        time.sleep(1.2)
        child.send_signal(signal.SIGCONT)
        assert child.wait(60) == 0
