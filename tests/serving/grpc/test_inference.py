"""The Inference service over the wire, against the library on the same engine."""

import dataclasses
import json
import re
import subprocess
import sys
import time

import jsonschema
import pytest

import jinfer
from jinfer.errors import ModelError
from jinfer.options.sampling import Sampling
from jinfer.serving.grpc import inference_pb2 as pb
from tests.serving.grpc.support import refused
from tests.serving.http.support import HI, Scripted, tool, until
from tests.text.replies import QWEN_XML_TEMPLATE

SEEDED = {"seed": 2**64 - 1, "max_tokens": 12, "ignore_eos": True, "temperature": 2}
TOOLS = [tool("pick", on={"type": "boolean"}, colour={"enum": ["red", "007"]}), tool("stop")]


@pytest.fixture
def tagged(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(QWEN_XML_TEMPLATE)
    return {"chat_template_file": path}


class Slow:
    """An engine whose requests would each take ten seconds."""

    def __init__(self, engine):
        self._engine = engine

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def submit(self, request, deliver):
        self.sequence = self._engine.submit(dataclasses.replace(request, grammar=self), deliver)
        return self.sequence

    def allowed(self, drafts=()):
        time.sleep(0.02)
        return [None]

    def accept(self, token):
        pass


@pytest.mark.parametrize(("method", "prompt"), [("generate", "Once"), ("generate", [1, 2]), ("chat", HI)])
def test_unary_stream_and_library_agree(server, llm, method, prompt):
    options = SEEDED | {"logprobs": 2, "logit_bias": {0xE6: 3.0, 97: False}}
    expected = getattr(llm, method)(prompt, **options)
    reply = getattr(server.client, method)(prompt, **options)
    deltas = list(server.client.stream(prompt, **options))
    assert list(reply.token_ids) == expected.token_ids == [token for delta in deltas for token in delta.token_ids]
    assert reply.text == expected.text == "".join(delta.text for delta in deltas)
    assert list(reply.logprobs) == [entry for delta in deltas for entry in delta.logprobs]
    for entry, wanted in zip(reply.logprobs, expected.logprobs, strict=True):
        assert (entry.logprob, tuple((top.token_id, top.logprob) for top in entry.top)) == (wanted.logprob, wanted.top)
        assert entry.token_id > 255 or entry.piece == bytes([entry.token_id])
    assert [delta.finish_reason for delta in deltas] == [0] * 11 + [pb.FINISH_REASON_LENGTH]
    for end in (reply, deltas[-1]):
        assert (end.usage.prompt_tokens, end.timings.predicted_n) == (expected.usage.prompt_tokens, 12)


def test_every_sampling_option_has_a_field_and_a_zero_is_not_the_default(server):
    options = {option.name for option in Sampling.options()} - {"mirostat"}  # which can only be off
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == options
    engine = Scripted(server.engine, list(b"abcd"))
    server.load(engine, Sampling(top_k=7, min_p=0.3, seed=5))
    reply = server.client.generate("a", min_p=0, seed=0, cache_prompt=False, stop="cd", samplers=["min_p"])
    wanted = Sampling(top_k=7, min_p=0, seed=0, cache_prompt=False, stop=("cd",), samplers=("min_p",))
    assert engine.requests[0].sampling == wanted
    assert (reply.text, reply.stop_string, reply.finish_reason) == ("ab", "cd", pb.FINISH_REASON_STOP)


@pytest.mark.parametrize(
    "options",
    [
        {"samplers": "min_p;temperature", "dry_sequence_breakers": "ab", "temp": 0},
        {"samplers": [], "dry_sequence_breakers": [], "mirostat": 0},
    ],
)
def test_the_client_reads_keywords_as_the_library_does(server, options):
    engine = Scripted(server.engine, [])
    server.load(engine, Sampling(seed=5))
    server.client.chat(HI, seed=-1, reasoning="off", **options)
    sent = engine.requests[0].sampling
    assert sent.seed != 5 and dataclasses.replace(sent, seed=-1) == Sampling().take(dict(options))


def test_the_client_replaces_a_lone_surrogate_in_prompts_and_tools(server):
    engine = Scripted(server.engine, [])
    server.load(engine)
    for text in ("cut \ud83d", "cut \ufffd"):
        server.client.generate(text)
        server.client.chat(HI, tools=[{"type": "function", "function": {"name": "f", "description": text}}])
    prompts = [request.prompt for request in engine.requests]
    assert prompts[:2] == prompts[2:]
    assert server.client.tokenize("\ud83d") == server.client.tokenize("\ufffd")


def test_a_tool_loop_with_thinking(server, tagged):
    said = (
        "Hm.</think>Sure.\n\n<tool_call>\n<function=pick>\n<parameter=colour>\n007\n</parameter>\n<parameter=on>\nTrue"
    )
    engine = Scripted(server.engine, list(said.encode()))
    server.load(engine, **tagged)
    reply = server.client.chat(HI, tools=TOOLS)
    deltas = list(server.client.stream(HI, tools=TOOLS))
    [call] = reply.tool_calls
    [first, *rest] = [piece for delta in deltas for piece in delta.tool_calls]
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm.", "Sure.", pb.FINISH_REASON_TOOL_CALLS)
    assert (call.name, json.loads(call.arguments)) == ("pick", {"colour": "007", "on": True})
    assert first.id and first.name == "pick" and not any(piece.id or piece.name for piece in rest)
    assert "".join(piece.arguments for piece in [first, *rest]) == call.arguments

    server.client.chat([*HI, reply, {"role": "tool", "tool_call_id": call.id, "content": "Done"}], tools=TOOLS)
    assert re.search("(?s)Hm.*Sure.*colour>\n007\n.*Done", server.client.detokenize(engine.requests[-1].prompt))
    inline = server.client.chat(HI, tools=TOOLS, tool_choice="none", reasoning_format="none")
    assert (inline.text, inline.reasoning, list(inline.tool_calls)) == ("<think>\n" + said, "", [])


def test_constraints_hold_a_random_model(server, tagged):
    server.load(**tagged)
    named = {"type": "function", "function": {"name": "pick"}}
    [call] = server.client.chat(HI, tools=TOOLS[:1], tool_choice=named, reasoning=False, max_tokens=200).tool_calls
    schema = TOOLS[0]["function"]["parameters"]
    jsonschema.validate(json.loads(call.arguments), schema)
    schema = schema | {"additionalProperties": False}
    reply = server.client.chat(HI, json_schema=schema, reasoning_budget=0, reasoning_budget_message="Enough")
    jsonschema.validate(json.loads(reply.text), schema)
    assert reply.reasoning == "Enough"
    assert re.fullmatch(r"\d{3}", server.client.generate("a", grammar="root ::= [0-9]{3}").text)


def test_tokens_information_statistics_and_progress(server, llm):
    client = server.client
    text = "<|im_start|>é the"
    for parse in (True, False):
        assert client.tokenize(text, parse_special=parse) == llm.tokenize(text, parse_special=parse)
    answer = server.stub.Tokenize(pb.TokenizeRequest(text=text, with_pieces=True))
    assert b"".join(answer.pieces).decode() == text == client.detokenize(answer.token_ids)
    assert client.detokenize(answer.token_ids, special=False) == "é the"
    info = client.model_info()
    assert (info.names, info.architecture, info.context, info.vocabulary_size) == (
        ["first", "second"],
        "qwen3",
        512,
        288,
    )
    assert info.default_sampling.top_k == 40 and not info.default_sampling.HasField("seed")

    before = client.statistics()
    deltas = list(client.stream([1] * 20, return_progress=True, cache_prompt=False, **SEEDED))
    assert [delta.prompt_progress.processed for delta in deltas if delta.HasField("prompt_progress")][-1] == 20
    until(lambda: client.statistics().predicted_tokens > before.predicted_tokens)
    assert client.statistics().prompt_tokens == before.prompt_tokens + 20


@pytest.mark.slow
@pytest.mark.parametrize("how", ["deadline", "unary", "stream", "dropped"])
def test_a_deadline_or_a_cancellation_stops_the_work(server, how):
    engine = Slow(server.engine)
    server.load(engine)
    request = pb.GenerateRequest(text="a", sampling={"ignore_eos": True})
    if how == "deadline":
        with refused("DEADLINE_EXCEEDED"):
            server.stub.Generate(request, timeout=0.5)
    elif how == "dropped":
        next(server.client.stream("a", ignore_eos=True))
    else:
        call = server.stub.Generate.future(request) if how == "unary" else server.stub.GenerateStream(request)
        until(lambda: server.client.statistics().running)
        call.cancel()
    until(lambda: not server.client.statistics().running)
    assert engine.sequence.cancelled and len(engine.sequence.tokens) < 500


@pytest.mark.slow
def test_a_full_queue_is_refused(server, monkeypatch):
    server.load(Slow(server.engine))
    monkeypatch.setattr(server.engine, "max_queue", 0)
    streams = [server.client.stream([index], ignore_eos=True) for index in range(server.engine.plan.parallel)]
    assert all(next(stream).token_ids for stream in streams)
    with refused("RESOURCE_EXHAUSTED"):
        server.client.generate("a")
    for stream in streams:
        stream.cancel()
    until(lambda: not server.client.statistics().running)


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"messages": []}, "INVALID_ARGUMENT", "messages is empty"),
        ({"messages": [{"content": "Hi"}]}, "INVALID_ARGUMENT", "needs a role"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, "OUT_OF_RANGE", "exceeds the available context"),
        ({"messages": [{"role": "user", "content": "x" * 2**24}]}, "RESOURCE_EXHAUSTED", "the limit of 16 MiB"),
        ({"sampling": {"temperature": -1}}, "INVALID_ARGUMENT", "temperature must be"),
        ({"constraint": {"json_schema": "{"}}, "INVALID_ARGUMENT", "json_schema is not JSON"),
        ({"constraint": {"json_schema": "[" * 100_000}}, "INVALID_ARGUMENT", "nested"),
        ({"constraint": {"grammar": "root ::= é"}}, "INVALID_ARGUMENT", "line 1: 'é'"),
        ({"tool_choice": {"mode": 9}}, "INVALID_ARGUMENT", "unknown value 9"),
        ({"tool_choice": {"names": ["f"]}}, "INVALID_ARGUMENT", "not among the tools"),
        ({"chat_template_kwargs": '{"enable_thinking": "no"}'}, "INVALID_ARGUMENT", "enable_thinking"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals_have_their_codes(server, fields, code, words):
    request = pb.ChatRequest(**{"messages": HI} | fields)
    with refused(code, words):
        server.stub.Chat(request)
    with refused(code, words):
        list(server.stub.ChatStream(request))


def test_a_failure_ends_a_stream_that_has_begun(server):
    server.load(Scripted(server.engine, list(b"ab"), ModelError("the logits are not finite")))
    stream = server.client.stream("a")
    assert next(stream).text == "a"
    with refused("INTERNAL", "not finite"):
        list(stream)


def test_the_client_names_a_bad_keyword(server):
    with pytest.raises(jinfer.RequestError, match="temprature"):
        server.client.generate("a", temprature=1)


@pytest.mark.slow
def test_the_client_imports_no_jax(server):
    program = f"import sys, jinfer; print(jinfer.Client({server.target!r}).tokenize('a'), 'jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[97] False\n"
