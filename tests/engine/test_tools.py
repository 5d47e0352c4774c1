"""Tools, constraints and the thinking budget through the library, on the real engine."""

import asyncio
import json
import re

import jsonschema
import pytest

import jinfer
from jinfer.frontend.streaming import AsyncDeltas
from jinfer.options.sampling import Sampling
from tests.lengths import context_of
from tests.text.replies import HI, POINT, TEMPLATES, tool

SMALL = {"on": {"type": "boolean"}, "size": {"type": "integer", "minimum": 1, "maximum": 99}}
TOOLS = [tool("set", ["size", "code"], code={"type": "string", "maxLength": 4}, **SMALL)]
SCHEMA = TOOLS[0]["function"]["parameters"] | {"additionalProperties": False}
RANDOM = {"temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 400}


@pytest.fixture(scope="module")
def thinker(tiny_file, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "tagged.jinja"
    path.write_text(TEMPLATES["qwen_xml"])
    options = {"reasoning_budget": 5, "reasoning_budget_message": "Enough.", "threads": 1}
    options |= context_of(tiny_file("qwen35"), 1024)
    with jinfer.LLM(tiny_file("qwen35"), chat_template_file=path, **options, **RANDOM) as llm:
        yield llm


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_thinks_within_its_budget_and_makes_a_valid_call(thinker, seed):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": seed}
    reply = thinker.chat(HI, **options)
    deltas = list(thinker.stream(HI, **options))
    [call] = reply.tool_calls
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert reply.reasoning.endswith("Enough.") and (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert "".join(piece.arguments for delta in deltas for piece in delta.tool_calls) == call.arguments
    assert thinker.chat([*HI, reply.message, {"role": "tool", "content": "Done"}], max_tokens=1).token_ids


def test_the_limit_wins_over_a_call(thinker):
    reply = thinker.chat(HI, tools=TOOLS, tool_choice="required", reasoning=False, max_tokens=32, seed=0)
    assert (reply.finish_reason, [call.name for call in reply.tool_calls]) == ("length", ["set"])


def test_constraints_hold_in_a_batch_as_they_do_alone(thinker):
    prompts = ["a", "b", "c"]
    replies = thinker.generate(prompts, json_schema=SCHEMA, seed=1)
    for prompt, reply in zip(prompts, replies, strict=True):
        jsonschema.validate(json.loads(reply.text), SCHEMA)
        assert reply.token_ids == thinker.generate(prompt, json_schema=SCHEMA, seed=1).token_ids
    assert re.fullmatch("[é日]{3}", thinker.chat(HI, grammar="root ::= [é日]{3}", seed=0).text)
    with pytest.raises(jinfer.RequestError, match="not both"):
        thinker.generate("a", json_schema=POINT, grammar='root ::= "a"')


def test_a_wait_that_is_cancelled_stops_the_work(llm):
    class Silent:
        cancelled = False

        def submit(self, request, deliver):
            return self

    async def wait():
        engine = Silent()
        stream = AsyncDeltas(engine, llm._input_processor.completion("a", Sampling()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.001)
        assert engine.cancelled

    asyncio.run(wait())


@pytest.mark.slow
def test_a_real_model_fills_in_a_call_and_a_schema(smollm):
    weather = tool("get_weather", ["city"], city={"type": "string"})
    person = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name", "age"]}
    with jinfer.LLM(smollm("q8_0"), ctx_size=512, temperature=0, max_tokens=60) as llm:
        asked = [{"role": "user", "content": "What is the weather in Paris?"}]
        [call] = llm.chat(asked, tools=[weather], tool_choice=weather).tool_calls
        assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
        schema = person | {"type": "object", "additionalProperties": False}
        reply = llm.chat([{"role": "user", "content": "Describe Ann, 31, as JSON"}], json_schema=schema)
        assert json.loads(reply.text) == {"name": "Ann", "age": 31}
