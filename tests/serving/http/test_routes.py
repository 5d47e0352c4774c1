"""The shape of what each route answers, on the real engine."""

import types

import anthropic
import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from jinfer.options.sampling import Sampling
from jinfer.serving.protocols.fields import Fields
from jinfer.serving.protocols.llama_server import detokenize
from tests import tiny
from tests.serving.http.support import HI, events, tool
from tests.serving.http.test_tools import PLAIN
from tests.text.vocabularies import sentencepiece, tokenizer_of

SHORT = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


@pytest.mark.parametrize(
    ("path", "body", "whole", "event"),
    [
        ("/v1/chat/completions", {"messages": HI, "tools": [tool("edit")]}, ChatCompletion, ChatCompletionChunk),
        (
            "/v1/responses",
            {"input": "Hi", "tools": [{"type": "function", "name": "edit"}]},
            Response,
            ResponseStreamEvent,
        ),
        (
            "/v1/messages",
            {"messages": HI, "tools": [{"name": "edit", "input_schema": {}}]},
            anthropic.types.Message,
            anthropic.types.RawMessageStreamEvent,
        ),
    ],
)
@pytest.mark.slow
def test_replies_fit_the_clients_own_types(server, thinking, path, body, whole, event):
    server.script(f"Hm</think>Ok\n\n{PLAIN}", **thinking)
    whole.model_validate(server.post(path, **body).json())
    chunks = [chunk for chunk in events(server.post(path, **body, stream=True)) if chunk != "[DONE]"]
    assert len(TypeAdapter(list[event]).validate_python(chunks)) > 8


def test_the_order_of_a_chat_stream(server):
    extras = {"stream_options": {"include_usage": True}, "return_progress": True, "timings_per_token": True}
    body = {"messages": [{"role": "user", "content": "order " * 120}], "logit_bias": {"97": 99}} | SHORT
    role, *middle, end, usage, done = events(server.post("/v1/chat/completions", **body, **extras, stream=True))
    total = usage["usage"]["prompt_tokens"]
    assert role["choices"][0]["delta"]["role"] == "assistant" and done == "[DONE]"
    progress = [chunk["prompt_progress"]["processed"] for chunk in middle[:-4]]
    assert len(progress) > 1 and progress == sorted(progress) and progress[-1] == total
    assert [(c["choices"][0]["delta"], c["timings"]["predicted_n"]) for c in middle[-4:]] == [
        ({"content": "a"}, count) for count in (1, 2, 3, 4)
    ]
    assert end["choices"] == [{"index": 0, "delta": {}, "finish_reason": "length"}]
    assert usage["choices"] == [] and usage["timings"]["cache_n"] + usage["timings"]["prompt_n"] == total

    again = server.post("/v1/chat/completions", **body).json()["usage"]
    assert again["total_tokens"] == total + 4 and again["prompt_tokens_details"]["cached_tokens"] > total - 40
    counts = server.post("/v1/messages", **body).json()["usage"]
    assert counts["input_tokens"] < 40 and counts["input_tokens"] + counts["cache_read_input_tokens"] == total
    assert server.post("/v1/chat/completions", **body, cache_prompt=False).json()["timings"]["cache_n"] == 0


def test_log_probabilities_are_those_of_the_raw_logits(server, llm):
    prompt = server.post("/apply-template", messages=HI).json()["prompt"]
    logits = np.asarray(llm.logits(llm.tokenize(prompt)))[-1].astype(float)
    best = np.argsort(-logits)[:3]
    expected = [(int(token), pytest.approx(logits[token] - np.logaddexp.reduce(logits), abs=1e-4)) for token in best]
    native = server.post("/completion", prompt=prompt, n_probs=3, **SHORT).json()["completion_probabilities"]
    assert [(top["id"], top["logprob"]) for top in native[0]["top_logprobs"]] == expected and len(native) == 4

    chat = {"messages": HI, "logprobs": True, "top_logprobs": 3} | SHORT
    assert server.post("/v1/chat/completions", **chat).json()["choices"][0]["logprobs"]["content"] == native
    *chunks, _ = events(server.post("/v1/chat/completions", **chat, stream=True))
    assert [entry for c in chunks[1:-1] for entry in c["choices"][0]["logprobs"]["content"]] == native
    legacy = server.complete(prompt=prompt, logprobs=3, extra_body=SHORT).choices[0].logprobs
    assert legacy.token_logprobs == [entry["logprob"] for entry in native] and len(legacy.text_offset) == 4
    output = server.post("/v1/responses", input="Hi", top_logprobs=3, **SHORT).json()["output"]
    assert output[0]["content"][0]["logprobs"] == native


def test_prompts_are_text_ids_a_mix_or_several(server, llm):
    def complete(prompt, **fields):
        return server.post("/completion", prompt=prompt, return_tokens=True, **SHORT | fields).json()

    expected = llm.generate("abc", **SHORT).token_ids
    for prompt in ("abc", [97, 98, 99], [97, "bc"], ["abc"]):
        assert complete(prompt)["tokens"] == expected
    assert [each["tokens"] == expected for each in complete(["xyz", [97, 98, 99]])] == [False, True]
    assert server.post("/completion", prompt="abc", **SHORT).json()["tokens"] == []
    sampled = [each["tokens"] for each in complete("abc", n=2, seed=5, temperature=2)]
    assert sampled == [llm.generate("abc", **SHORT | {"temperature": 2}, seed=seed).token_ids for seed in (5, 6)]
    several = server.complete(prompt=["abc", "xy"], n=2, extra_body=SHORT)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (5, 16)


@pytest.mark.parametrize(
    ("limit", "stop", "native", "messages"),
    [(9, [], ("eos", ""), ("end_turn", None)), (9, ["c"], ("word", "c"), ("stop_sequence", "c")),
     (2, [], ("limit", ""), ("max_tokens", None))],
)  # fmt: skip
def test_why_a_reply_ended(server, limit, stop, native, messages):
    server.script("abcd")
    reply = server.post("/completion", prompt="x", n_predict=limit, stop=stop).json()
    assert (reply["stop_type"], reply["stopping_word"]) == native and reply["stop"] and not reply["truncated"]
    reply = server.anthropic.messages.create(model="m", messages=HI, max_tokens=limit, stop_sequences=stop)
    assert (reply.stop_reason, reply.stop_sequence) == messages


def test_tokenizing(server):
    pieces = server.post("/tokenize", content="aü<|im_end|>", with_pieces=True).json()["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xBC], "<|im_end|>"]
    assert server.post("/detokenize", tokens=[each["id"] for each in pieces]).json() == {"content": "aü<|im_end|>"}
    assert tiny.IM_END not in server.post("/tokenize", content="<|im_end|>", parse_special=False).json()["tokens"]


def test_detokenizing_keeps_the_space_before_a_word():
    input_processor = types.SimpleNamespace(tokenizer=tokenizer_of(sentencepiece()))
    assert detokenize(input_processor, Fields({"tokens": input_processor.tokenizer.encode("the")})) == {
        "content": " the"
    }


def test_models_and_properties(server, thinking):
    (model,) = server.openai.models.list()
    assert (model.id, model.aliases) == ("first", ["first", "second"]) and server.openai.models.retrieve("a/b") == model
    assert (model.meta["n_ctx_train"], model.meta["n_vocab"]) == (8192, 288)
    (summary,) = server.http.get("/models").json()["models"]
    assert (model.tags, summary["name"], summary["capabilities"]) == (["small"], "first", ["completion"])
    props = server.http.get("/props").json()
    assert server.complete(prompt="a", max_tokens=1).system_fingerprint == props["build_info"]
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (8192, 4)
    assert (
        props["chat_template"] == tiny.CHAT_TEMPLATE and not props["chat_template_caps"]["supports_preserve_reasoning"]
    )
    server.load(**thinking)
    assert all(server.http.get("/props").json()["chat_template_caps"].values())


def test_metrics_count_the_work(server):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {sample.name.removeprefix("llamacpp:"): sample.value for f in families for sample in f.samples}

    before = read()
    server.post("/completion", prompt=[1] * 10, cache_prompt=False, **SHORT)
    after = read()
    assert [after[name] - before[name] for name in ("prompt_tokens_total", "tokens_predicted_total")] == [10, 4]
    assert after["n_tokens_max"] >= 13 and after["predicted_tokens_seconds"] > 0 and after["requests_deferred"] == 0
    assert read()["predicted_tokens_seconds"] == 0  # nothing was generated since the last scrape
    assert server.http.get("/metrics").headers["process-start-time-unix"].isdecimal()


@pytest.mark.parametrize("stream", [False, True])
def test_response_fields_choose_what_a_completion_reports(server, stream):
    wanted = ["prompt", "generation_settings/logit_bias", "timings/nothing", "prompt/a"]
    response = server.post(
        "/completion", prompt="a", response_fields=wanted, logit_bias=[[5, 2]], stream=stream, **SHORT
    )
    bans = [{"token": token, "bias": None} for token in sorted(server.engine.model.tokenizer.end_ids)]
    last = events(response)[-1] if stream else response.json()
    assert last == {"prompt": "a", "generation_settings/logit_bias": [{"token": 5, "bias": 2}, *bans]}
    assert server.post("/completion", prompt="a", response_fields=[[]]).status_code == 400


def test_an_idle_slot_has_no_tokens_to_go(server):
    server.load(sampling=Sampling(max_tokens=9))
    assert {slot["next_token"][0]["n_remain"] for slot in server.http.get("/slots").json()} == {-1}


def test_a_prompt_can_be_an_object(server):
    results = server.post("/completion", prompt=["ab", {"prompt_string": "ab"}], **SHORT).json()
    assert [result["prompt"] for result in results] == ["ab", "ab"]
    seeing = {"prompt_string": "<__media__>", "multimodal_data": ["AAAA"]}
    for prompt, cause in [
        ({}, "prompt.prompt_string is missing"),
        (seeing, "no projector is loaded"),
        (seeing | {"prompt_string": "a"}, "has 0 for 1"),
        (seeing | {"multimodal_data": [1]}, "in base64"),
        ([seeing, "a"], "one prompt"),
    ]:
        assert cause in server.post("/completion", prompt=prompt).json()["error"]["message"]


@pytest.mark.parametrize(("path", "name"), [("/completion", "prompt"), ("/v1/responses", "input")])
def test_progress_comes_with_timings(server, path, name):
    asked = {"stream": True, "return_progress": True, "timings_per_token": True, "cache_prompt": False}
    chunks = events(server.post(path, **{name: "abc"}, grammar="root ::= [a-z]+", **asked, **SHORT))
    first, *_, last = (chunk for chunk in chunks if "prompt_progress" in chunk)
    assert (first["timings"]["prompt_n"], first["timings"]["prompt_ms"]) == (0, 0)
    assert last["timings"]["prompt_n"] == last["prompt_progress"]["total"]
    counts = [chunk["timings"]["predicted_n"] for chunk in chunks if "timings" in chunk]
    assert counts == [0, 0, 1, 2, 3, 4, 4]
