"""Drafts as the library, HTTP and gRPC show them. The model is its own drafter, so free text is always accepted."""

import json
from unittest import mock

import jsonschema
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import jinfer
from jinfer.executor.speculative.costs import StepCostModel
from jinfer.text.grammar.state import ReplyGrammar
from tests.lengths import context_of
from tests.serving.grpc import support as grpc_support
from tests.serving.http import support as http_support
from tests.serving.http.support import HI, events, tool
from tests.text.replies import POINT, TEMPLATES

pytestmark = pytest.mark.slow

LENGTH = 5
LETTERS = {"logit_bias": dict.fromkeys(b"abcdefghijklmnopqrstuvwxyz", 50), "seed": 1, "max_tokens": 25}


@pytest.fixture(scope="module")
def options(tiny_file, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tagged.jinja"
    template.write_text(TEMPLATES["qwen_xml"])
    model = tiny_file("qwen35")
    return {"model": model, "chat_template_file": template, "threads": 1} | context_of(model, 1024)


@pytest.fixture(scope="module")
def plain(options):
    with jinfer.LLM(**options, spec_type="none") as llm:
        yield llm


@pytest.fixture(scope="module")
def speculative(options):
    """Rows are taken to be free, so that the length of n-gram drafts does not vary with the machine."""
    drafts = {"spec_draft_model": options["model"], "spec_draft_n_max": LENGTH, "spec_ngram_size_n": 4}
    free_rows = mock.patch.object(StepCostModel, "predict", lambda _, __, drafts, *___: np.ones(len(drafts)))
    with free_rows, jinfer.LLM(**options, **drafts) as llm:
        yield llm


@pytest.fixture
def runs(monkeypatch, speculative):
    """The text of each run of drafts that a grammar let through."""
    seen = []
    allowed = ReplyGrammar.allowed

    def watched(grammar, drafts=()):
        masks = allowed(grammar, drafts)
        seen.append(speculative.detokenize(list(drafts)[: len(masks) - 1]))
        return masks

    monkeypatch.setattr(ReplyGrammar, "allowed", watched)
    return seen


def essence(reply):
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return reply.token_ids, reply.text, reply.reasoning, calls, reply.finish_reason, reply.usage.completion_tokens


def test_the_library_counts_drafts(plain, speculative):
    without = plain.generate("Hi", **LETTERS)
    reply = speculative.generate("Hi", **LETTERS)
    assert essence(reply) == essence(without)
    assert (without.timings.draft_n, without.timings.draft_n_accepted) == (0, 0)
    assert (reply.timings.draft_n, reply.timings.draft_n_accepted) == (20, 20)  # the first token, then four rounds


def test_http_counts_drafts(plain, speculative):
    with http_support.running(speculative._engine, metrics=True) as server:

        def counters():
            families = text_string_to_metric_families(server.http.get("/metrics").text)
            samples = (sample for family in families for sample in family.samples if "spec_decode" in sample.name)
            return {(s.name.removeprefix("llamacpp:spec_decode_num_"), *s.labels.items()): s.value for s in samples}

        server.load(plain._engine)
        assert "draft_n" not in server.post("/completion", prompt="Hi", **LETTERS).json()["timings"]
        assert not any(slot["speculative"] for slot in server.http.get("/slots").json())
        server.load()
        assert all(slot["speculative"] for slot in server.http.get("/slots").json())
        before = counters()
        for path in "/completion", "/v1/completions", "/v1/chat/completions":
            body = http_support.asking(path) | LETTERS
            *_, last = (event for event in events(server.post(path, **body, stream=True)) if "timings" in event)
            for timings in server.post(path, **body).json()["timings"], last["timings"]:
                assert (timings["draft_n"], timings["draft_n_accepted"]) == (20, 20)
        grown = {key: more for key, value in counters().items() if (more := value - before.get(key, 0))}
    totals = {("drafts_total",): 24, ("draft_tokens_total",): 120, ("accepted_tokens_total",): 120}
    assert grown == totals | {("accepted_tokens_per_pos_total", ("position", str(i))): 24 for i in range(LENGTH)}


def test_grpc_counts_drafts(speculative):
    """The drafter knows nothing of the grammar, so some of its drafts fail."""
    options = LETTERS | {"grammar": "root ::= [a-t]+"}
    library = speculative._engine.statistics
    with grpc_support.running(speculative._engine) as server:
        server.load()
        before = server.client.statistics()
        *_, last = server.client.stream("Hi", **options)
        timings = server.client.generate("Hi", **options).timings
        after = server.client.statistics()
    assert 0 < timings.draft_n_accepted == last.timings.draft_n_accepted < timings.draft_n
    assert after.draft_tokens - before.draft_tokens == 2 * timings.draft_n
    assert after.accepted_draft_tokens - before.accepted_draft_tokens == 2 * timings.draft_n_accepted
    assert sum(after.accepted_by_position) == after.accepted_draft_tokens and after.drafts == library().drafts > 0


@pytest.mark.parametrize("end", range(8, 9 + LENGTH))
def test_a_stop_string_ends_anywhere_in_a_run_of_accepted_drafts(plain, speculative, end):
    text = plain.generate("Hi", **LETTERS).text
    stop = text[end - 4 : end]
    deltas = list(speculative.stream("Hi", stop=stop, **LETTERS))
    reply = deltas[-1].reply
    assert "".join(delta.text for delta in deltas) == text[: end - 4] and reply.stop_string == stop
    assert essence(reply) == essence(plain.generate("Hi", stop=stop, **LETTERS))
    assert reply.timings.draft_n_accepted >= LENGTH


def test_thinking_ends_inside_a_run_of_drafts_before_a_schema(plain, speculative, runs):
    """The budget forces the close, and n-grams draft it and the answer from an earlier turn."""
    schema = POINT | {"properties": {"x": {"const": 1234}}}
    options = {"json_schema": schema, "reasoning_budget": 3, "reasoning_budget_message": " That will do."}
    options |= {"logit_bias": dict.fromkeys(b" \n", -50), "seed": 1}
    for earlier in '{"x":1234}', '{"y":"no"}':
        messages = [{"role": "user", "content": f"Well. That will do.\n</think>{earlier}"}]
        runs.clear()
        reply = speculative.chat(messages, **options)
        assert any('>{"' in run for run in runs) and reply.timings.draft_n_accepted > LENGTH
        jsonschema.validate(json.loads(reply.text), schema)
        assert reply.reasoning.endswith("That will do.") and essence(reply) == essence(plain.chat(messages, **options))


def test_a_tool_call_is_drafted_from_an_earlier_one(plain, speculative, runs):
    tools = [tool("run", command={"enum": ["ls -l 日本", "ls -a 日光"]})]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "reasoning": False, "seed": 1}
    first = plain.chat(HI, **options)
    messages = [*HI, first.message, {"role": "tool", "content": "Done"}]
    deltas = list(speculative.stream(messages, **options))
    reply = deltas[-1].reply
    assert essence(reply) == essence(plain.chat(messages, **options)) and reply.finish_reason == "tool_calls"
    assert "".join(piece.arguments for delta in deltas for piece in delta.tool_calls) == reply.tool_calls[0].arguments
    assert reply.timings.draft_n_accepted > 10 and any("command" in run for run in runs), runs
