"""GrammarCompiler that are costly for llguidance: bounds on strings, and a lexer that gives up."""

import json

import pytest
from llguidance import LLParserLimits

from jinfer.errors import RequestError
from jinfer.text.grammar import lark
from jinfer.text.turn import make_grammar
from tests.text.replies import follows, grammars, tool, turn_of
from tests.text.test_grammar_state import written


@pytest.mark.parametrize("form", ["tagged", "json"])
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
def test_a_string_with_a_large_bound_can_be_written(form, limits):
    tools = [tool("f", ["text"], text={"type": "string"} | limits, n={"type": "integer"})]
    tools[0]["function"]["strict"] = True
    call = written(form, "f", {"text": "日 <b>\n</parameter>\nand more\n", "n": 1})
    assert follows(form, call.replace("\\u65e5", "日"), tools=tools)


def test_a_bound_is_exact_and_a_bounded_value_holds_no_closing_tag():
    def takes(text):
        tools = [tool("f", text={"type": "string", "minLength": 2, "maxLength": 500})]
        return follows("tagged", written("tagged", "f", {"text": text}), tools=tools)

    assert [takes("é" * length) for length in (1, 2, 500, 501)] == [False, True, True, False]
    assert not any(map(takes, ["ab\n<parameter=x>", "ab\n</parameter>", "ab\n</parameter>\n<b>"]))


@pytest.mark.parametrize("form", ["tagged", "json"])
def test_a_bound_too_large_to_count_up_to_does_not_fail_a_long_value(monkeypatch, caplog, form):
    monkeypatch.setattr(lark, "_LIMITS", LLParserLimits(max_lexer_states=1500))
    tools = [tool("f", extra={"$defs": {"text": {"type": "string", "maxLength": 100_000}}}, a={"$ref": "#/$defs/text"})]
    assert follows(form, written(form, "f", {"a": "b" * 4000}), tools=tools)
    assert caplog.messages == ["the tool 'f' is enforced only in part: a maxLength is over 32768"]


def test_a_lexer_that_gives_up_fails_only_its_own_request(monkeypatch):
    """Each length of a bounded string is a state of the lexer, which here may have only a few."""
    monkeypatch.setattr(lark, "_LIMITS", LLParserLimits(max_lexer_states=1500))
    tools = [tool("hard", text={"type": "string", "maxLength": 5000}), tool("easy", text={"type": "string"})]
    vocabulary = grammars("tagged").vocabulary
    waiting = make_grammar(turn_of("tagged", tools=tools), grammars("tagged"))
    with pytest.raises(RequestError, match="cannot be followed"):
        follows("tagged", written("tagged", "hard", {"text": "b" * 4000}), tools=tools)
    easy = written("tagged", "easy", {"text": "a"})
    assert follows("tagged", easy, tools=tools)
    for token in vocabulary(easy.encode()):
        waiting.allowed()
        waiting.accept(token)
