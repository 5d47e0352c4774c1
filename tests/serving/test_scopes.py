"""API keys and salts share no cached tokens, on any way in."""

import pytest

import jinfer
from tests.serving.grpc.support import free_port
from tests.serving.http.support import PATHS, asking, running


@pytest.fixture(scope="module")
def server(tiny_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scopes")
    with (
        jinfer.LLM(tiny_file("qwen3", "q8_0"), threads=1, spec_type="none", slot_save_path=folder) as llm,
        running(llm._engine, api_key="one,two", grpc_port=free_port()) as server,
    ):
        server.load()
        yield server


def post(server, key, path, **body):
    return server.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})


def cached_tokens(server, key, prompt, **fields):
    return post(server, key, "/completion", prompt=prompt, n_predict=1, **fields).json()["timings"]["cache_n"]


@pytest.mark.parametrize("path", PATHS)
def test_each_route_keeps_keys_and_salts_apart(server, path):
    def reused(key, **fields):
        before = server.engine.statistics().cached_tokens
        post(server, key, path, max_tokens=1, **asking(path, "My PIN is 4831."), **fields).raise_for_status()
        return server.engine.statistics().cached_tokens - before

    assert [reused("one", cache_salt=path), reused("two", cache_salt=path)] == [0, 0]
    assert reused("one", cache_salt=f"another {path}") == 0
    assert reused("one", cache_salt=path) > 10


def test_a_key_is_one_scope_on_both_protocols(server):
    def over_grpc(key, **options):
        with jinfer.Client(f"127.0.0.1:{server.service.options.grpc_port}", api_key=key, timeout=120) as client:
            return client.generate([7] * 20, max_tokens=1, **options).usage.cached_tokens

    assert cached_tokens(server, "one", [7] * 20) == 0
    assert [over_grpc("two"), over_grpc("one", cache_salt="salt"), over_grpc("one")] == [0, 0, 19]


def test_slot_actions_reach_only_the_keys_own_conversations(server):
    cached_tokens(server, "two", [8] * 5, id_slot=2)
    cached_tokens(server, "one", [9] * 20, id_slot=2)
    assert post(server, "two", "/slots/2?action=save", filename="two").json()["n_saved"] == 5
    assert post(server, "two", "/slots/2?action=erase").json()["n_erased"] == 5
    assert post(server, "one", "/slots/2?action=save", filename="one").json()["n_saved"] == 20
    for action in ("restore", "save"):
        assert post(server, "two", f"/slots/2?action={action}", filename="one").status_code == 400
    assert post(server, "one", "/slots/2?action=restore", filename="one").json()["n_restored"] == 20


def test_the_library_takes_a_salt(llm):
    cached = [llm.generate([11] * 20, max_tokens=1, cache_salt=salt).usage.cached_tokens for salt in "aba"]
    assert cached == [0, 0, 19]
