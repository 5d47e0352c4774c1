"""Objects inside a tool's arguments, judged by jsonschema."""

import itertools
import json

import jsonschema
import pytest

from tests.text.replies import TEMPLATES, follows, read, sample_reply, tool, turn_of
from tests.text.test_grammar_state import written

NUMBER = {"type": "integer", "minimum": 1}
LINES = {"start_line": NUMBER, "end_line": NUMBER}
OPEN = {"type": "object", "properties": {"path": {"type": "string", "maxLength": 9}} | LINES, "required": ["path"]}
CLOSED = OPEN | {"additionalProperties": False}
DEFINITIONS = {"$defs": {"range": CLOSED, "tree": {"properties": LINES | {"child": {"$ref": "#/$defs/tree"}}}}}
RANGE = {"path": "a", "start_line": 1, "end_line": 2}
ORDERS = [{key: RANGE[key] for key in order} for order in itertools.permutations(RANGE)]
WRONG = [{}, {"end_line": 1}, RANGE | {"end_line": 0}, RANGE | {"other": 1}, RANGE | {"other": "a"}, None, [], 1]

# A schema, and where an object lies in its values.
PLACES = {
    "open": (OPEN, lambda value: value),
    "typed others": (OPEN | {"additionalProperties": NUMBER}, lambda value: value),
    "nullable": ({"anyOf": [{"$ref": "#/$defs/range", "description": "d"}, {"type": "null"}]}, lambda value: value),
    "combined": ({"allOf": [{"properties": LINES, "type": ["object", "array"]}, OPEN]}, lambda value: value),
    "list": ({"type": "array", "items": CLOSED, "minItems": 2, "maxItems": 3}, lambda value: [RANGE, value]),
    "map": ({"type": "object", "additionalProperties": CLOSED}, lambda value: {"a": value}),
    "recursive": ({"$ref": "#/$defs/tree", "type": "object"}, lambda value: {"child": {"child": value}}),
}


@pytest.mark.parametrize("tool_format", ["qwen_xml", "hermes"])
@pytest.mark.parametrize("place", PLACES)
def test_properties_come_in_any_order_and_fit_the_schema(tool_format, place):
    schema, wrap = PLACES[place]
    tools = [tool("f", ["x"], DEFINITIONS, x=schema)]
    tools[0]["function"]["strict"] = True
    validator = jsonschema.Draft202012Validator(tools[0]["function"]["parameters"])
    assert validator.is_valid({"x": wrap(RANGE)})
    for value in [*map(wrap, ORDERS + WRONG), [RANGE], [RANGE] * 3, [RANGE] * 4]:
        assert follows(tool_format, written(tool_format, "f", {"x": value}), tools=tools) == validator.is_valid(
            {"x": value}
        ), value
    twice = written(tool_format, "f", {"x": wrap(RANGE)}).replace("start_line", "end_line")
    assert not follows(tool_format, twice, tools=tools)


def test_white_space_is_free_as_in_any_json():
    call = written("qwen_xml", "f", {"x": json.dumps([ORDERS[-1], RANGE], indent=2)})
    assert follows("qwen_xml", call, tools=[tool("f", x=PLACES["list"][0])])


@pytest.mark.parametrize("tool_format", ["hermes", "smollm", "llama"])
def test_arguments_beside_other_names_come_in_any_order(tool_format):
    tools = [tool("f", extra={"additionalProperties": True}, **LINES)]
    assert follows(tool_format, written(tool_format, "f", {"other": [], "end_line": 2, "start_line": 1}), tools=tools)


def test_parts_that_set_the_same_keyword_both_hold():
    parts = [{"properties": {"a": NUMBER}, "additionalProperties": False}, {"properties": {"b": NUMBER}}]
    tools = [tool("f", x={"allOf": parts})]
    assert follows("hermes", written("hermes", "f", {"x": {"a": 1}}), tools=tools)
    assert not follows("hermes", written("hermes", "f", {"x": {"b": 1}}), tools=tools)


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", TEMPLATES)
def test_whatever_a_random_model_writes_is_valid(tool_format):
    lines = {"type": "object", "properties": LINES, "required": ["end_line"], "additionalProperties": False}
    tools = [tool("f", ["x"], x={"type": "array", "items": {"anyOf": [lines, CLOSED]}, "minItems": 1, "maxItems": 2})]
    turn = turn_of(tool_format, tools=tools, tool_choice=tools[0])
    for seed in range(5):
        [(_, arguments)] = read(turn.reply_format, sample_reply(tool_format, turn, seed))[2]
        jsonschema.validate(arguments, tools[0]["function"]["parameters"])
