"""The process under a supervisor: what it tells systemd, how it stops, and how it fails."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import jinfer
from jinfer.cli import serve, signals, systemd
from jinfer.engine import watchdog
from jinfer.options.engine import EngineOptions
from jinfer.options.server import ServerOptions
from jinfer.serving.http.connection import GRACE_SECONDS
from tests.edit import decoded, edited
from tests.serving.grpc.support import free_port, refused
from tests.serving.http.support import ending, events, until

slow = pytest.mark.slow

UNIT = Path(__file__).parents[2] / "scripts/jinfer.service"
PROMPT = "abcdefg" * 10
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING
DEVICE_ERROR = "the engine failed on CPU: JaxRuntimeError: INTERNAL: CUDA error: an illegal memory access"
HANG = "the engine hangs on CPU: a step has made no progress for 0.3 s"


class Supervisor:
    """The far end of NOTIFY_SOCKET."""

    def __init__(self, listener):
        self._listener = listener
        self.lines = []
        listener.setblocking(False)

    def heard(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self.lines += self._listener.recv(4096).decode().split("\n")
        return self.lines


@pytest.fixture
def supervisor(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")  # the system picks an abstract name
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + listener.getsockname()[1:].decode())
        yield Supervisor(listener)


@pytest.fixture
def faulty(tiny_file, tmp_path):
    """Starts a command whose steps obey the files hold, fail and hang in `tmp_path`."""
    with contextlib.ExitStack() as stack:

        def start(command, *flags, **variables):
            words = [sys.executable, Path(__file__).with_name("faulty.py"), command, *flags]
            words += ["-m", tiny_file("qwen3", "q8_0"), "-t", 1]
            variables = os.environ | {"FAULTS": str(tmp_path)} | variables
            process = subprocess.Popen([*map(str, words)], stderr=subprocess.PIPE, text=True, env=variables)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def served(faulty, supervisor):
    with contextlib.ExitStack() as stack:

        def start(*flags, **variables):
            port = free_port()
            process = faulty("serve", "--port=0", "--grpc-port", port, *flags, **variables)
            log = ""
            while "ready" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            http = stack.enter_context(httpx.Client(base_url=re.search(r"http://[\d.:]+", log)[0], timeout=60))
            client = stack.enter_context(jinfer.Client(f"127.0.0.1:{port}", timeout=60))
            health = health_pb2_grpc.HealthStub(client._channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
            assert next(health).status == SERVING
            until(lambda: "READY=1" in supervisor.heard())
            return SimpleNamespace(process=process, http=http, grpc=client, health=health)

        yield start


@contextlib.contextmanager
def three_held_requests(server, folder):
    """A whole one, a streamed one and one over gRPC, behind a step that does not end."""
    (folder / "hold").touch()
    body = {"prompt": PROMPT} | GREEDY
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.http.post, "/completion", json=body | {"stream": s}) for s in (False, True)]
        replies.append(pool.submit(lambda: list(server.grpc.stream(PROMPT, **GREEDY))))
        until(lambda: (now := server.grpc.statistics()).running + now.queued == 3)
        yield replies


def assert_all_failed(replies, reason):
    whole, streamed, by_grpc = replies
    assert whole.result().status_code == 503
    for error in (whole.result().json()["error"], events(streamed.result())[-1]["error"]):
        assert error["code"] == 503 and reason in error["message"]
    with refused("UNAVAILABLE", reason):
        by_grpc.result()


@slow
def test_it_sleeps_though_polled_and_sigterm_lets_open_requests_finish(served, supervisor, tmp_path):
    flags = "--metrics", "--sleep-idle-seconds=0.5", "--drain-seconds=600", "--slot-save-path", tmp_path / "saved"
    server = served(*flags, WATCHDOG_USEC="2000000")

    def is_asleep():
        for path in ("/health", "/metrics", "/slots", "/models", "/props"):
            server.http.get(path).raise_for_status()
        return server.grpc.model_info().is_sleeping and "STATUS=sleeping" in supervisor.heard()

    until(is_asleep)
    assert supervisor.lines[:2] == ["STATUS=loading the model", "EXTEND_TIMEOUT_USEC=120000000"]
    pings = supervisor.lines.count("WATCHDOG=1")
    until(lambda: is_asleep() and supervisor.heard().count("WATCHDOG=1") > pings)
    with three_held_requests(server, tmp_path) as replies:
        supervisor.heard()
        server.process.terminate()
        assert next(server.health).status == NOT_SERVING
        server.health.cancel()
        for response in (server.http.get("/health"), server.http.post("/completion", json={"prompt": "a"})):
            assert (response.status_code, response.json()["error"]["message"]) == (503, "the server is shutting down")
        with refused("UNAVAILABLE", "shutting down"):
            server.grpc.generate("a")
        until(lambda: "STOPPING=1" in supervisor.heard())
        assert not any(reply.done() for reply in replies) and not list(tmp_path.glob("saved/*/entry-*"))
        (tmp_path / "hold").unlink()
    whole, streamed, by_grpc = (reply.result() for reply in replies)
    assert whole.json()["tokens_predicted"] == events(streamed)[-1]["tokens_predicted"] == len(by_grpc) == 8
    status, log = ending(server.process)
    assert status == 0 and log.endswith("stopped\n") and list(tmp_path.glob("saved/*/entry-*"))


@slow
def test_the_deadline_ends_requests_and_a_second_signal_the_process(served, tmp_path):
    server = served("--drain-seconds=0.5")
    with three_held_requests(server, tmp_path) as replies:
        server.process.terminate()
    assert_all_failed(replies, "did not end within 0.5 s (--drain-seconds)")
    assert server.process.poll() is None  # it waits for the step
    server.process.terminate()
    status, log = ending(server.process)
    assert status == 128 + signal.SIGTERM and log.endswith("jinfer: ended by a second signal, SIGTERM\n")


@slow
@pytest.mark.parametrize(("fault", "reason"), [("fail", DEVICE_ERROR), ("hang", HANG)], ids=["device error", "hang"])
def test_a_failed_engine_ends_its_requests_its_health_and_the_process(served, supervisor, tmp_path, fault, reason):
    server = served("--step-timeout", 0.3 if fault == "hang" else 0)
    with three_held_requests(server, tmp_path) as replies:
        (tmp_path / fault).touch()
        (tmp_path / "hold").unlink()
    assert_all_failed(replies, reason)
    assert next(server.health).status == NOT_SERVING
    server.health.cancel()
    with contextlib.suppress(httpx.TransportError):  # it may have gone already
        assert server.http.get("/health").status_code == 503
    status, log = ending(server.process)
    assert status == 1 and log.startswith(f"jinfer: error: {reason}") and log.count("\n") == 1
    assert supervisor.heard()[-1].startswith(f"STATUS=error: {reason}")


@slow
def test_a_batch_that_hangs_ends_and_answers_nothing(faulty, tmp_path):
    (tmp_path / "hang").touch()
    (tmp_path / "in").write_text(json.dumps({"prompt": "a"}))
    status, log = ending(faulty("batch", tmp_path / "in", tmp_path / "out", "--step-timeout=0.3", "--no-warmup"))
    assert status == 1 and log.splitlines()[-1].startswith(f"jinfer: error: {HANG}")
    assert not (tmp_path / "out").exists() or not (tmp_path / "out").read_text()


@slow
def test_a_chat_ends_at_logits_that_are_not_finite(jinfer_command, tiny_file, tmp_path):
    sound = tiny_file("qwen3", "q8_0")
    norm = decoded(sound)["output_norm.weight"] * np.float32(np.nan)
    path = edited(sound, tmp_path / "model.gguf", tensors={"output_norm.weight": norm})
    status, _, log = jinfer_command("chat", "-m", path, "-t", 1, "--no-warmup", input=b"Hi\nAgain\n")
    assert status == 1 and re.match("jinfer: error: the engine failed on CPU: .* not finite", log.splitlines()[-1])


def test_a_close_that_hangs_or_fails_is_an_error():
    released = threading.Event()
    engine = SimpleNamespace(close=released.wait, failure=None)
    with pytest.raises(jinfer.JinferError, match="has not ended its step or its save"):
        serve._close(engine, 0.01)
    released.set()
    engine.failure = "the engine failed in its last step"
    with pytest.raises(jinfer.JinferError, match=engine.failure):
        serve._close(engine, 60)


def test_one_signal_that_comes_twice_is_not_a_second(monkeypatch):
    handlers = {}
    heard = []
    clock = iter([0, signals.ECHO_SECONDS / 2, 1])
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr(signal, "getsignal", lambda n: signal.SIG_IGN if n == signal.SIGHUP else signals._unwind)
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    signals.stop_on_signals(lambda: heard.append("first"), heard.append)
    for number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
        handlers[number](number, None)
    assert heard == ["first", signal.SIGINT] and signal.SIGHUP not in handlers  # as under nohup


def test_the_watchdog_is_fed_only_while_all_is_sound(supervisor, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", str(10**12))
    notifier = systemd.Systemd()
    notifier.ping(lambda: False)
    assert not supervisor.heard()
    notifier.ping(lambda: True)
    notifier.ping(lambda: True)
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    systemd.Systemd().ping(lambda: True)
    notifier.status("a file's name\nREADY=1")
    assert supervisor.heard() == ["WATCHDOG=1", "STATUS=a file's name READY=1"]


def test_only_a_load_that_shows_progress_gets_more_time(supervisor, monkeypatch):
    notifier = systemd.Systemd()
    looks = [(0, 0), (4, 0), (4.01, 100), (4.02, 1 << 20), (4.03, 1 << 20)]
    monkeypatch.setattr(systemd, "time", SimpleNamespace(process_time=lambda: looks[0][0]))
    monkeypatch.setattr(watchdog, "disk_traffic", lambda: looks[0][1])
    counts = []
    notifier._has_started = SimpleNamespace(
        is_set=lambda: not looks, wait=lambda _: (looks.pop(0), counts.append(len(supervisor.heard())))
    )
    notifier._ask_for_time()
    assert counts == [1, 2, 2, 3, 3]


def test_a_socket_that_has_gone_is_one_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    notifier = systemd.Systemd()
    notifier.ready("loaded")
    notifier.stopping("closing")
    assert [record.levelname for record in caplog.records if record.levelname != "DEBUG"] == ["WARNING"]


def test_the_unit_waits_for_the_drain_and_the_save():
    minutes = int(re.search(r"(?m)^TimeoutStopSec=(\d+)min$", UNIT.read_text())[1])
    needed = ServerOptions().drain_seconds + EngineOptions().slot_save_seconds + serve.CLOSE_SECONDS + 3 * GRACE_SECONDS
    assert needed < 60 * minutes


def test_systemd_accepts_the_unit(program, tmp_path):
    analyze = shutil.which("systemd-analyze") or pytest.skip("systemd-analyze is not on PATH")
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/jinfer/.venv/bin/jinfer", str(program)))
    done = subprocess.run([analyze, "verify", "--man=no", unit], capture_output=True, text=True)
    assert done.returncode == 0 and UNIT.name not in done.stderr, done.stderr
