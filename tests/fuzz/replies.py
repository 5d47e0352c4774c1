"""Arbitrary replies to arbitrary tools, and arbitrary grammars. Only a JinferError may come of them."""

import json

from jinfer.text.chat import Constraint
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.tool_parsers import select_tool_parser
from jinfer.text.tools import ToolSet
from tests.text.replies import TEMPLATES, compiler_for, read

_LEAVES = [
    *("string", "integer", "number", "array", "object", "null", "boolean", "a", "b", "", "\n", "\0", "a>", "\ud800"),
    *("#", "#/properties/a", "#/$defs/a", "#/anyOf/0", "^a+$", "(", "\\", "[", "(?=a)", "a{99999}", "/", "date"),
    *(0, 1, -1, 3, 0.5, 2**31, 10**30, 10**400, 1e308, 5e-324, True, False, None),
]
_KEYWORDS = [
    *("type", "type", "properties", "items", "required", "enum", "const", "$ref", "$defs", "allOf", "anyOf", "oneOf"),
    *("additionalProperties", "patternProperties", "prefixItems", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "multipleOf", "minItems", "maxItems", "minProperties", "$id", "not", "a", "b"),
]
_HEADS = ["<tool_call>\n<function=f>\n", '<tool_call>\n{"name": "f"', '<tool_call>[{"name": "f"', '{"name": "f"']
_MARKUP = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", ">", "<", "\n"),
    *("<parameter=a>\n", "<parameter=b>\n", "\n</parameter>\n", ', "arguments": ', ', "parameters": {', " ", " " * 500),
    *(
        "{",
        "}",
        "[",
        "]",
        ",",
        '"',
        "\\",
        ":",
        "\x1c",
        "\u2028",
        "[" * 2000,
        "]" * 2000,
        "[" * 200 + "]" * 200,
        *_HEADS,
    ),
]
_VALUES = ["1", "1e999", "9" * 5000, "-0", "NaN", "True", "null", '"\\ud800"', '["\\udc00"]', '{"a": 1}', "[1e999]"]
_GBNF = [
    *("\nroot ::= ", "\na ::= ", "root", "a", " ", '"', '"a"', '""', "[", "]", "[a-z]", "[^", "-", "(", ")", "|", "."),
    *("*", "+", "?", "{2}", "{0}", "{3,1}", "{1,", "{99999999999999999999}", "{0,99999}", "}", "#", "\n", "\ud800"),
    *("\\", "\\x", "\\x00", "\\u", "\\ud800", "\\U", "\\Uffffffff", "\\n"),
]


def reply(choose):
    """Where the text is cut changes nothing, and all that comes out can be sent."""
    tool_format = choose.one_of([*TEMPLATES, "qwen_xml"])
    start = choose.one_of(["answer", "free", "opened", "thinking"])
    format = choose.one_of(["auto", "none", "deepseek-legacy"])
    constrained = choose.below(4) == 3
    reply_format = ReplyFormat(
        start, format, select_tool_parser(TEMPLATES[tool_format]), _tool_set(choose).callable, constrained
    )
    text = choose.one_of(["", _HEADS[0] + "<parameter=a>\n", *_HEADS]) + choose.text(_MARKUP + _VALUES, 12)
    cuts = sorted(choose.below(len(text) + 1) for _ in range(choose.below(6)))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for truncated in (False, True):
        whole = read(reply_format, [text], truncated, raw=True)
        assert read(reply_format, chunks, truncated, raw=True) == whole, text
        json.dumps(whole, ensure_ascii=False).encode()


def grammar(choose):
    """Of tools, of a JSON schema, or in GBNF."""
    compiler = compiler_for(choose.one_of(list(TEMPLATES)))
    kind = choose.below(3)
    if kind:
        fields = (_object(choose, 3), None) if kind == 1 else (None, "root ::= " + choose.text(_GBNF, 10))
        matcher = compiler.answer(Constraint.of(*fields), after_thinking=False)
    else:
        matcher = compiler.calls(_tool_set(choose))
    matcher.compute_bitmask()


def _tool_set(choose):
    schema = {"properties": {"a": _object(choose, 2)}} | _object(choose, 2)
    function = {"name": "f", "parameters": schema, "strict": choose.below(4) == 3}
    return ToolSet.of([{"type": "function", "function": function}])


def _object(choose, depth):
    return {choose.one_of(_KEYWORDS): _json(choose, depth) for _ in range(choose.below(4))}


def _json(choose, depth):
    kind = choose.below(4) if depth else 0
    if kind == 3:
        return [_json(choose, depth - 1) for _ in range(choose.below(4))]
    return _object(choose, depth - 1) if kind == 2 else choose.one_of(_LEAVES)
