"""A model with other markers needs only a ChatFormat: the prompt, the parser and the grammar all follow it."""

from dataclasses import replace

import pytest

from jinfer.options.chat import ChatOptions
from jinfer.text.chat import Chat, Constraint
from jinfer.text.chat_format import CHATML_FORMAT
from jinfer.text.grammar.closing import close_thinking
from jinfer.text.grammar.compiler import GrammarCompiler
from jinfer.text.templates.template import CHATML, ChatTemplate
from jinfer.text.tool_parsers.hermes import HermesParser
from jinfer.text.turn import make_grammar, make_turn
from tests.text.replies import HI, allowed, compiler_for, read


class BracketParser(HermesParser):
    chat_format = replace(CHATML_FORMAT, thinking_opening="[THINK]", thinking_closing="[/THINK]")


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(compiler_for("hermes").tokenizer, BracketParser())


def turn_of(messages=HI, **fields):
    return make_turn(Chat(messages, **fields), ChatOptions(), ChatTemplate("{# [THINK] #}" + CHATML), BracketParser())


def test_the_parser_reads_only_the_formats_own_tags():
    reply_format = turn_of().reply_format
    assert read(reply_format, "[THINK]a</think>[/THINK]b") == ("a</think>", "b", [])
    assert read(reply_format, "<think>a</think>") == ("", "<think>a</think>", [])


def test_a_continued_message_gets_the_formats_tags():
    turn = turn_of([*HI, {"role": "assistant", "reasoning_content": "a", "content": "b"}])
    assert turn.prompt.endswith("assistant\n[THINK]a[/THINK]b")


def test_the_budget_and_the_schema_follow_the_formats_tags(compiler):
    grammar = make_grammar(turn_of(reasoning_budget=2, constraint=Constraint({"const": 1})), compiler)
    vocabulary = compiler.vocabulary
    for token in vocabulary(b"[THINK]ab"):
        assert allowed(grammar, vocabulary.size)[token]
        grammar.accept(token)
    for token in compiler.tokenizer.encode("[/THINK]"):
        assert allowed(grammar, vocabulary.size).nonzero()[0].tolist() == [token]
        grammar.accept(token)
    assert allowed(grammar, vocabulary.size)[vocabulary(b"12")].tolist() == [True, False]


def test_an_end_inside_the_thinking_forces_the_formats_closing_tag(compiler):
    tokenizer = compiler.tokenizer
    grammar = close_thinking(tokenizer, turn_of().reply_format, tokenizer.encode("[THINK]a"), None)
    assert allowed(grammar, tokenizer.vocab_size).nonzero()[0].tolist() == tokenizer.encode("[/THINK]")[:1]
