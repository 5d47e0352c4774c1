"""What the first release saved still restores.

Commit ca84d33 wrote all of tests/expected/released-1: it converted a tiny hybrid, saved a conversation of 81 tokens as
"named", and recorded its own reply to the next turn. That stands for what users have, so it is never made anew.
"""

import json
import shutil
from pathlib import Path

import pytest

import jinfer
from tests.serving.http.support import running
from tests.serving.test_scopes import cached_tokens

RELEASED = Path(__file__).parents[1] / "expected" / "released-1"
TURN = json.loads((RELEASED / "next_turn.json").read_text())
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def start(tmp_path, monkeypatch, **options):
    """The kernels are part of the fingerprint, and every processor runs the portable ones."""
    monkeypatch.setenv("JINFER_KERNELS", "portable")
    saved = shutil.copytree(RELEASED / "saved", tmp_path / "saved")
    sizes = {"threads": 1, "ctx_size": 256, "parallel": 1, "spec_type": "none"}
    return jinfer.LLM(RELEASED / "model.gguf", slot_save_path=str(saved), **sizes | options)


def assert_it_goes_on(llm):
    reply = llm.generate(TURN["prompt"], **GREEDY)
    assert reply.usage.cached_tokens == TURN["cached_tokens"] == 81
    assert [each.token_id for each in reply.logprobs] == TURN["token_ids"]
    assert [each.logprob for each in reply.logprobs] == pytest.approx(TURN["logprobs"], abs=5e-3)


def test_a_conversation_restores_with_the_same_reply(tmp_path, monkeypatch):
    with start(tmp_path, monkeypatch) as llm:
        assert_it_goes_on(llm)
        assert llm._engine.conversations.restore(0, "named").tokens == 81


def test_on_a_server_with_keys_it_belongs_to_the_first(tmp_path, monkeypatch):
    with start(tmp_path, monkeypatch) as llm, running(llm._engine, api_key="first,second") as server:
        server.load()
        cached = [cached_tokens(server, key, TURN["prompt"]) for key in ("second", "first")]
    assert cached == [0, 81]


def test_raising_the_trained_length_keeps_it(tmp_path, monkeypatch):
    with start(tmp_path, monkeypatch, override_kv="qwen35.context_length=int:4096") as llm:
        assert_it_goes_on(llm)
