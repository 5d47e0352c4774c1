"""A backlog or a large reply leaves turns for other requests, and an idle server takes any number of choices."""

import asyncio

import pytest

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.streaming import AsyncDeltas
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.serving.http import encoding
from jinfer.serving.protocols.fields import encode
from tests.serving.http.support import Scripted


def test_the_loop_turns_between_the_deltas_of_a_backlog(engine):
    scripted = Scripted(engine, [97] * 50)
    output = InputProcessor(scripted, ChatOptions(), Sampling()).completion("a", Sampling())
    turns = []

    async def read():
        seen = []
        async for _ in AsyncDeltas(scripted, output):
            seen.append(len(turns))
            asyncio.get_running_loop().call_soon(turns.append, None)
        return seen

    assert asyncio.run(read()) == list(range(51))


def test_a_large_reply_is_encoded_in_small_pieces(monkeypatch):
    tokens = [{"id": n, "top": [n, "é"]} for n in range(5000)]
    value = {"choices": [{"logprobs": {"content": tokens}}, {}], 1: [], "tokens": list(range(50_000)), "none": None}
    pieces = []
    monkeypatch.setattr(encoding, "encode", lambda part: pieces.append(encode(part)) or pieces[-1])
    assert encoding.encode_in_pieces(value) == encode(value)
    assert max(map(len, pieces)) < 5000
    assert encoding.encode_in_pieces([iter(tokens), iter([])]) == encode([tokens, []])


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_more_choices_than_the_queue_holds_are_served(server, monkeypatch, path):
    monkeypatch.setattr(server.engine, "max_queue", 8)
    reply = server.post(path, prompt="a", n=16, max_tokens=20, ignore_eos=True).raise_for_status().json()
    assert len(reply if path == "/completion" else reply["choices"]) == 16
