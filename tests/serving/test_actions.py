"""Unloading, loading and the slot actions, on every way in."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jinfer
from tests.serving.grpc.support import free_port, refused
from tests.serving.http.support import PATHS, asking, running, until

pytestmark = pytest.mark.slow

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("actions")
    path = folder / "model.gguf"
    path.write_bytes(tiny_file("qwen3", "q8_0").read_bytes())
    return path


@pytest.fixture(scope="module")
def sleeper(model):
    with jinfer.LLM(model, threads=1, slot_save_path=model.parent / "saved") as llm:
        yield llm


@pytest.fixture(scope="module")
def _server(sleeper):
    with running(sleeper._engine, grpc_port=free_port(), metrics=True) as server:
        server.load()
        with jinfer.Client(f"127.0.0.1:{server.service.options.grpc_port}", timeout=120) as server.grpc:
            yield server


@pytest.fixture
def server(_server):
    _server.grpc.wake()
    return _server


def state(server):
    """Every route that tells must agree."""
    [value] = {server.http.get(path).json()["data"][0]["status"]["value"] for path in ("/models", "/v1/models")}
    assert (
        server.http.get("/props").json()["is_sleeping"] == server.grpc.model_info().is_sleeping == (value != "loaded")
    )
    return value


def error(response):
    return response.status_code, response.json()["error"]["message"]


@contextlib.contextmanager
def held(engine):
    """The engine's thread does nothing inside the block."""
    entered = threading.Event()
    released = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(engine.call, lambda _: (entered.set(), released.wait()), wake=False)
        try:
            entered.wait()
            yield
        finally:
            released.set()


def test_each_way_in_unloads_and_loads(server, sleeper):
    for _ in range(2):
        assert server.post("/models/unload", model="any").json() == {"success": True}
        assert state(server) == "unloaded"
    for _ in range(2):
        assert server.http.post("/models/load").json() == {"success": True}
        assert state(server) == "loaded"
    for way, asleep in ((server.grpc, "unloaded"), (sleeper, "sleeping")):
        way.sleep()
        assert (state(server), sleeper.is_sleeping) == (asleep, True)
        way.wake()
        assert (state(server), sleeper.is_sleeping) == ("loaded", False)
    assert error(server.post("/models/unload", model=7))[0] == 400 and state(server) == "loaded"


def test_only_a_request_that_computes_wakes_it(server, sleeper):
    ways = [
        lambda: server.post("/completion", prompt="Hello", return_tokens=True, **GREEDY).json()["tokens"],
        lambda: server.grpc.generate("Hello", **GREEDY).token_ids,
        lambda: sleeper.generate("Hello", **GREEDY).token_ids,
    ]
    expected = ways[0]()
    server.grpc.sleep()
    for path in ("/health", "/metrics", "/props", "/slots", "/v1/models"):
        assert server.http.get(path).status_code == 200
    assert server.post("/tokenize", content="a").json() == {"tokens": server.grpc.tokenize("a")}
    assert server.post("/apply-template", **asking(PATHS[0])).is_success and not server.grpc.statistics().running
    assert error(server.post("/completion", prompt=[-1]))[0] == 400 and state(server) == "unloaded"
    for way in ways:
        server.grpc.sleep()
        assert (way(), state(server)) == (expected, "loaded")


def test_a_failed_wake_is_a_503_and_the_next_request_tries_again(server, model):
    server.grpc.sleep()
    aside = model.rename(model.with_name("aside"))
    try:
        for path in ("/v1/chat/completions", "/models/load"):
            status, message = error(server.post(path, **asking(path), stream=True))
            assert status == 503 and message.startswith("the model cannot wake") and str(model) in message
        with refused("UNAVAILABLE", "the model cannot wake"):
            server.grpc.generate("a")
        assert server.http.get("/health").status_code == 200 and state(server) == "unloaded"
    finally:
        aside.rename(model)
    assert len(server.grpc.generate("a", **GREEDY).token_ids) == 8


def test_open_requests_are_not_unloaded_from_under(server):
    with ThreadPoolExecutor() as pool:
        with held(server.engine):
            reply = pool.submit(server.grpc.generate, "a", **GREEDY)
            until(lambda: server.grpc.statistics().queued)
            refusal = pool.submit(server.post, "/models/unload")
            until(lambda: len(server.engine._input_queue._open) == 3)  # with the call that holds it
        assert error(refusal.result())[0] == 429 and "requests are open" in refusal.result().text
        assert (len(reply.result().token_ids), state(server)) == (8, "loaded")


def test_actions_that_wait_hold_up_nothing_else(server):
    server.grpc.sleep()
    with ThreadPoolExecutor(40) as pool:  # more than an event loop has threads
        with held(server.engine):
            loads = [pool.submit(server.post, "/models/load") for _ in range(40)]
            until(lambda: server.service.open_requests == 40 and state(server) == "loading")
            assert server.post("/tokenize", content="a").is_success and server.http.get("/health").is_success
        assert all(load.result().is_success for load in loads)


def test_a_slot_is_saved_erased_and_restored(server, model):
    def ask():
        return server.post("/completion", prompt="abcdefg" * 30, id_slot=2, **GREEDY).json()

    first = ask()
    saved = server.post("/slots/2?action=save", filename="a b.bin").json()
    assert (first["id_slot"], saved["id_slot"], saved["filename"]) == (2, 2, "a b.bin")
    assert saved["n_saved"] >= 210 and saved["n_written"] > 0 and saved["timings"]["save_ms"] > 0
    assert (model.parent / "saved" / "a b.bin").is_file()
    assert server.http.post("/slots/2?action=erase").json()["n_erased"] >= 210
    restored = server.post("/slots/1?action=restore", filename="a b.bin").json()
    assert (restored["id_slot"], restored["n_restored"]) == (1, saved["n_saved"])
    assert restored["n_read"] > 0 and restored["timings"]["restore_ms"] > 0
    again = ask()
    assert again["content"] == first["content"] and again["timings"]["prompt_n"] <= 64


@pytest.mark.parametrize(
    ("target", "body", "words"),
    [
        ("0", {}, "action is missing"),
        ("0?action=copy", {}, "save, restore, erase"),
        ("first?action=erase", {}, "whole number"),
        ("4?action=erase", {}, "from 0 to 3"),
        ("0?action=save", {}, "filename is missing"),
        ("0?action=save", {"filename": "../outside"}, "without a folder"),
        ("0?action=restore", {"filename": "absent"}, "no saved conversation"),
    ],
)
def test_a_bad_slot_action(server, target, body, words):
    status, message = error(server.post(f"/slots/{target}", **body))
    assert status == 400 and words in message


def test_slot_actions_need_a_folder(llm):
    with running(llm._engine) as server:
        server.load()
        assert error(server.post("/slots/0?action=erase")) == (501, "slot actions need the flag --slot-save-path")
