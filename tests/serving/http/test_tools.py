import json

import jsonschema
import pytest

from tests.serving.http.support import CHATS, HI, Said, events, tool

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
EDIT = tool("edit", path=STRING, line=INTEGER)
MIXED = tool("mixed", code={"$ref": "#/$defs/code"}, limit={"anyOf": [INTEGER, {"type": "null"}]})
MIXED["function"]["parameters"]["$defs"] = {"code": STRING}
SMALL = {"type": "object", "properties": {"on": {"type": "boolean"}, "size": {"enum": ["S", "L"]}}}
SMALL |= {"required": ["on", "size"], "additionalProperties": False}


def call(name, **arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


PLAIN = call("edit", path="a", line=1)
EDITED = ("edit", {"path": "a", "line": 1})
AWKWARD = '  if a && b:\n    <div class="x">\\n</div>\n'
CASES = {
    "text, then two calls": (f"Hm\n</think>\n\nOk\n\n{PLAIN}\n{PLAIN}", Said("Ok", "Hm", [EDITED, EDITED])),
    "a call before the thinking ends": (f"Hm\n{PLAIN}", Said("", "Hm", [EDITED])),
    "an awkward value, in another order": (
        "</think>" + call("edit", line=7, path=AWKWARD),
        Said(calls=[("edit", {"path": AWKWARD, "line": 7})]),
    ),
    "types from the schema": (
        "</think>" + call("mixed", code="007", limit="None") + "\n" + call("mixed", limit=12, code=12),
        Said(calls=[("mixed", {"code": "007", "limit": None}), ("mixed", {"code": "12", "limit": 12})]),
    ),
    "no closing tag": ("</think>" + PLAIN.removesuffix("\n</tool_call>"), Said(calls=[EDITED])),
    "a tag mentioned in thinking": ("Use <tool_call> later\n</think>\n\nNo", Said("No", "Use <tool_call> later")),
}


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("case", CASES)
def test_calls_are_read_however_the_stream_is_split(server, thinking, route, case):
    text, said = CASES[case]
    for script, stream in ((text, False), (text.encode(), True)):
        server.script(script, **thinking)
        assert server.ask(route, stream, tools=[EDIT, MIXED]) == said


@pytest.mark.parametrize("route", CHATS)
def test_tags_are_text_when_no_tool_is_offered(server, thinking, route):
    server.script("</think>" + PLAIN, **thinking)
    assert server.ask(route, True) == Said(PLAIN)


@pytest.mark.slow
def test_a_long_argument_is_streamed_as_it_comes(server, thinking):
    server.script("</think>" + call("edit", path="x" * 5000, line=1), **thinking)
    *chunks, _ = events(server.post("/v1/chat/completions", messages=HI, tools=[EDIT], stream=True))
    first, *rest = (call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", []))
    assert first["id"] and (first["type"], first["function"]["name"]) == ("function", "edit")
    assert all(each.keys() == {"index", "function"} and each["function"].keys() == {"arguments"} for each in rest)
    pieces = [each["function"]["arguments"] for each in (first, *rest)]
    assert max(map(len, pieces)) < 30 and json.loads("".join(pieces)) == {"path": "x" * 5000, "line": 1}


def test_the_limit_wins_over_an_unfinished_call(server, thinking):
    server.script(("</think>" + call("edit", path="x" * 100, line=1)).encode(), **thinking)
    choice = server.openai.chat.completions.create(model="m", messages=HI, tools=[EDIT], max_tokens=90).choices[0]
    assert choice.finish_reason == "length" and choice.message.tool_calls[0].function.name == "edit"
    assert server.ask("messages", tools=[EDIT], max_tokens=90) == Said(calls=[("edit", {})], cut=True)


@pytest.mark.slow
@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("choice", ["required", "set"])
def test_a_random_model_is_held_to_the_chosen_tool(server, thinking, route, choice):
    server.load(**thinking, reasoning_budget=3)
    tools = [{"type": "function", "function": {"name": name, "parameters": SMALL}} for name in ("get", "put", "set")]
    said = server.ask(route, True, tools=tools, choice=choice, seed=1, max_tokens=400, parallel_tool_calls=False)
    ((name, arguments),) = said.calls
    assert name in (("get", "put", "set") if choice == "required" else (choice,))
    jsonschema.validate(arguments, SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("route", CHATS)
def test_a_schema_binds_after_a_budget_that_runs_out(server, thinking, route):
    server.load(**thinking, reasoning_budget_message="Enough.")
    budget = {"thinking": {"type": "enabled", "budget_tokens": 5}} if route == "messages" else {"reasoning_budget": 5}
    said = server.ask(route, True, schema=SMALL, seed=2, max_tokens=300, **budget)
    jsonschema.validate(json.loads(said.text), SMALL)
    assert said.reasoning.endswith("Enough.") and "think>" not in said.reasoning and len(said.reasoning) < 30


@pytest.mark.parametrize("route", ["chat", "completions", "native"])
def test_a_grammar_holds(server, route):
    assert server.ask(route, grammar='root ::= "yes" | "no"', max_tokens=9) in (Said("yes"), Said("no"))
