"""GrammarCompiler that are costly for llguidance: bounds on strings, and a lexer that gives up."""

import json

import pytest
from llguidance import LLParserLimits

from jinfer.errors import RequestError
from jinfer.text.grammar import lark
from jinfer.text.turn import make_grammar
from tests.text.replies import compiler_for, follows, tool, turn_of
from tests.text.test_grammar_state import written


@pytest.mark.parametrize("tool_format", ["qwen_xml", "hermes"])
@pytest.mark.parametrize(
    "limits",
    [
        {"maxLength": 500},
        {"minLength": 1, "maxLength": 100_000},
        {"minLength": 20, "maxLength": 2000},
        {"maxLength": 5000, "pattern": "日"},
        {"pattern": "^[^!]{1,2000}$"},
    ],
    ids=json.dumps,
)
def test_a_string_with_a_large_bound_can_be_written(tool_format, limits):
    tools = [tool("f", ["text"], text={"type": "string"} | limits, n={"type": "integer"})]
    tools[0]["function"]["strict"] = True
    call = written(tool_format, "f", {"text": "日 <b>\n</parameter>\nand more\n", "n": 1})
    assert follows(tool_format, call.replace("\\u65e5", "日"), tools=tools)


def test_a_bound_is_exact_and_a_bounded_value_holds_no_closing_tag():
    def takes(text):
        tools = [tool("f", text={"type": "string", "minLength": 2, "maxLength": 500})]
        return follows("qwen_xml", written("qwen_xml", "f", {"text": text}), tools=tools)

    assert [takes("é" * length) for length in (1, 2, 500, 501)] == [False, True, True, False]
    assert not any(map(takes, ["ab\n<parameter=x>", "ab\n</parameter>", "ab\n</parameter>\n<b>"]))


@pytest.mark.parametrize("tool_format", ["qwen_xml", "hermes"])
def test_a_bound_too_large_to_count_up_to_does_not_fail_a_long_value(monkeypatch, caplog, tool_format):
    monkeypatch.setattr(lark, "_LIMITS", LLParserLimits(max_lexer_states=1500))
    tools = [tool("f", extra={"$defs": {"text": {"type": "string", "maxLength": 100_000}}}, a={"$ref": "#/$defs/text"})]
    assert follows(tool_format, written(tool_format, "f", {"a": "b" * 4000}), tools=tools)
    assert caplog.messages == ["the tool 'f' is enforced only in part: a maxLength is over 32768"]


def test_a_lexer_that_gives_up_fails_only_its_own_request(monkeypatch):
    """Each length of a bounded string is a state of the lexer, which here may have only a few."""
    monkeypatch.setattr(lark, "_LIMITS", LLParserLimits(max_lexer_states=1500))
    tools = [tool("hard", text={"type": "string", "maxLength": 5000}), tool("easy", text={"type": "string"})]
    vocabulary = compiler_for("qwen_xml").vocabulary
    waiting = make_grammar(turn_of("qwen_xml", tools=tools), compiler_for("qwen_xml"))
    with pytest.raises(RequestError, match="cannot be followed"):
        follows("qwen_xml", written("qwen_xml", "hard", {"text": "b" * 4000}), tools=tools)
    easy = written("qwen_xml", "easy", {"text": "a"})
    assert follows("qwen_xml", easy, tools=tools)
    for token in vocabulary(easy.encode()):
        waiting.allowed()
        waiting.accept(token)
