"""Right recursion in GBNF, judged by the same grammars left as they are."""

import itertools
import random

import pytest
from llguidance import LLParserLimits

from jinfer.text.grammar import gbnf, lark

TEXTS = [bytes(letters) for size in range(6) for letters in itertools.product(b"ab", repeat=size)]


def matcher_of(grammar):
    matcher = lark.compile_rules("\n".join(["start: answer", *gbnf.to_lark(grammar)]))
    assert not matcher.is_error(), (grammar, matcher.get_error())
    return matcher


def language(grammar):
    matcher = matcher_of(grammar)
    trials = ((text, matcher.deep_copy()) for text in TEXTS)
    return [text for text, trial in trials if trial.consume_tokens(list(text)) and trial.is_accepting()]


def random_body(rng, depth):
    def part():
        choices = ['"a"', '"b"', '"ab"', "root", "x", "y"]
        atom = f"({random_body(rng, depth - 1)})" if depth and rng.random() < 0.3 else rng.choice(choices)
        return atom + rng.choice(["", "", "", "?", "*"])

    return " | ".join(" ".join([rng.choice(['"a"', '"b"']), *(part() for _ in range(rng.randrange(3)))]) for _ in "12")


def test_the_language_stays_the_same(monkeypatch):
    rng = random.Random(0)
    grammars = ["\n".join(f'{name} ::= {random_body(rng, 1)} | "b"' for name in ("root", "x", "y")) for _ in range(40)]
    grammars += ['root ::= root | x | "a"\nx ::= "b"? root |', 'root ::= "a" | "b" x\nx ::= "a" x']
    rewritten = list(map(language, grammars))
    monkeypatch.setattr(gbnf, "without_right_recursion", lambda rules: rules)
    assert rewritten == list(map(language, grammars))


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= [a-z] root | [a-z]",
        'root ::= "(" root ")" | word\nword ::= ([a-z] word)?',
        'root ::= "(" root ")" | [a-z] odd?\nodd ::= [a-z] (root | "." odd |)',
    ],
)
def test_the_work_for_a_token_does_not_grow_with_the_reply(monkeypatch, grammar):
    """The parser fails once one character takes more than so many items."""

    def takes_a_long_reply():
        matcher = matcher_of(grammar)
        return all(matcher.compute_bitmask() and matcher.consume_token(ord("a")) for _ in range(500))

    monkeypatch.setattr(lark, "_LIMITS", LLParserLimits(max_items_in_row=100))
    assert takes_a_long_reply()
    monkeypatch.setattr(gbnf, "without_right_recursion", lambda rules: rules)
    assert not takes_a_long_reply()
