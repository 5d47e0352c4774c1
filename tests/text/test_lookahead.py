"""Masks along drafts, judged by a grammar that is given one token at a time and never sees a draft."""

import random

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from jinfer.errors import RequestError
from jinfer.text.chat import Constraint
from jinfer.text.grammar.lark import compile_rules
from jinfer.text.grammar.state import ReplyGrammar, Rules
from jinfer.text.parsing.parser import ReplyParser
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.turn import make_grammar
from tests.text.replies import POINT, TOOLS, compiler_for, turn_of
from tests.text.test_grammar_state import written

ARGUMENTS = {"code": "a 日 <b>\n", "on": True, "path": [{"x": 1}]}
CLOSED = {"reasoning_budget": 6, "reasoning_budget_message": " Enough."}
CASES = {
    "a call after text": ("qwen_xml", {"tools": TOOLS}, "é <tool_call> </thin</think>\n\n日 <tool_ {call}\n{call}"),
    "a call that ends thinking": ("qwen_xml", {"tools": TOOLS}, "\n<think> Hm 🙂\n{call}"),
    "a call with no tag": (
        "qwen_xml",
        {"tools": TOOLS},
        "</think>```\n<function=now>\n```\n<function=now>\n</function>",
    ),
    "a required call": ("hermes", {"tools": TOOLS, "tool_choice": "required"}, "<think>日</think>\n\n{call}"),
    "a list of calls": ("smollm", {"tools": TOOLS}, " Well 日 <tool_call{call}"),
    "a bare call": ("llama", {"tools": TOOLS}, " {call}"),
    "a bare call that is only text": ("llama", {"tools": TOOLS}, "Like {call}"),
    "a schema or a call": ("qwen_xml", {"tools": TOOLS, "constraint": Constraint(POINT)}, 'Hm</think>\n\n{"x": 12}'),
    "a schema with no thinking": ("hermes", {"constraint": Constraint(POINT)}, '{"x": 12}'),
    "a spent budget": ("qwen_xml", {"constraint": Constraint(POINT)} | CLOSED, 'abcde日 Enough.\n</think>\n{"x": 1}'),
    "only a budget": ("hermes", CLOSED, " <think>ab日🙂 Enough.\n</think> So </think>"),
}


def permits(mask, token):
    return mask is None or np.unpackbits(mask.view(np.uint8), bitorder="little")[token]


def spell(masks):
    return [None if mask is None else mask.tobytes() for mask in masks]


def one_by_one(grammar, tokens, drafts, end_ids):
    for token in tokens:
        grammar.accept(token)
    masks = grammar.allowed()
    for token in drafts:
        if token in end_ids or not permits(masks[-1], token):
            break
        grammar.accept(token)
        masks += grammar.allowed()
    return masks


def write(grammar, vocabulary, text, rng):
    """A reply that is `text` as far as the grammar allows, cut into tokens at random."""
    tokens = []
    left = text.encode()
    for _ in range(len(left) + 40):
        [mask] = grammar.allowed()
        fitting = [t for t, piece in enumerate(vocabulary.tokens) if left.startswith(piece) and permits(mask, t)]
        if not left:
            break
        tokens.append(rng.choice(fitting or [t for t in range(vocabulary.size) if permits(mask, t)]))
        if tokens[-1] in vocabulary.end_ids:
            return tokens[:-1]
        left = left.removeprefix(vocabulary.tokens[tokens[-1]])
        grammar.accept(tokens[-1])
    return tokens


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_masks_along_drafts_are_those_of_accepting_them(case, seed):
    tool_format, fields, text = CASES[case]
    turn = turn_of(tool_format, **fields)
    vocabulary = compiler_for(tool_format).vocabulary
    rng = random.Random(seed)
    text = text.replace("{call}", written(tool_format, "mix", ARGUMENTS).removeprefix("</think>\n\n"))
    reply = write(make_grammar(turn, compiler_for(tool_format)), vocabulary, text, rng)
    detours = [vocabulary(text.encode()) for text in ("</think>", '</think>{"x":7', "<tool_call>\n", "日", '"}', "1")]
    grammar = make_grammar(turn, compiler_for(tool_format))
    done = 0
    given = []
    expected = []
    while done < len(reply):
        right = [*reply, vocabulary.eos_token_id][done : done + rng.choice([1, 3, 12, 63])]
        cut = rng.randrange(len(right))
        wrong = right[:cut] + rng.choice([*detours, [rng.randrange(vocabulary.size)]]) + right[cut + 1 :]
        for drafts in right, wrong:
            given.append(grammar.allowed(drafts))
            fresh = make_grammar(turn, compiler_for(tool_format))
            expected.append(spell(one_by_one(fresh, reply[:done], drafts, vocabulary.end_ids)))
        assert len(given[-2]) == len(right) + (right[-1] != vocabulary.eos_token_id)
        start = done
        done += rng.choice([1, 1, 2, 9])
        for token in reply[start:done]:
            grammar.accept(token)
    assert list(map(spell, given)) == expected  # only now, since masks must outlast later calls


def test_a_mask_from_a_rejected_draft_is_not_reused():
    """After `ax` and `bx` the lexer is in one state, at one depth, and only the parser knows what comes next."""
    vocabulary = compiler_for("smollm").vocabulary
    rules = Rules([compile_rules('start: "a" W "1" | "b" W "2"\nW: /x+/', vocabulary.compiled)])
    grammar, fresh = (ReplyGrammar(compiler_for("smollm"), ReplyFormat("answer"), rules) for _ in range(2))
    assert len(grammar.allowed(vocabulary(b"axx"))) == 4
    assert spell(one_by_one(grammar, vocabulary(b"bxx"), [], [])) == spell(
        one_by_one(fresh, vocabulary(b"bxx"), [], [])
    )


def test_a_draft_that_breaks_the_matcher_does_no_harm():
    vocabulary = compiler_for("smollm").vocabulary
    wide = " | ".join(f'"c" "{number}"' for number in range(100))
    rules = f'%llguidance {{"no_forcing": true}}\nstart: "s" "t" ("a" "b" wide | "d" "e")\nwide: {wide}'
    limits = LLParserLimits(max_items_in_row=50)
    matcher = LLMatcher(vocabulary.compiled, rules, log_level=0, limits=limits)
    grammar, fresh = (ReplyGrammar(compiler_for("smollm"), ReplyFormat("answer"), Rules([matcher])) for _ in range(2))
    with pytest.raises(RequestError, match="cannot be followed"):
        one_by_one(fresh, [], vocabulary(b"stabc"), [])
    grammar.accept(*vocabulary(b"s"))
    assert 1 < len(grammar.allowed(vocabulary(b"tabc"))) < 5
    assert permits(one_by_one(grammar, [], vocabulary(b"tde"), [])[3], vocabulary.eos_token_id)


@pytest.mark.parametrize("start", ["", "</think>", "</think><tool_call>\n<function=run>\n<parameter=command>\n"])
def test_looking_ahead_does_not_read_the_reply_again(start, monkeypatch):
    vocabulary = compiler_for("qwen_xml").vocabulary
    grammar = make_grammar(turn_of("qwen_xml", tools=TOOLS), compiler_for("qwen_xml"))
    for token in vocabulary(start.encode() + b"a long reply " * 100):
        grammar.accept(token)
    read = []
    push = ReplyParser.push
    monkeypatch.setattr(ReplyParser, "push", lambda parser, text: read.append(text) or push(parser, text))
    monkeypatch.setattr(LLMatcher, "deep_copy", None)
    assert len(grammar.allowed(vocabulary(b"more"))) == 5
    assert "".join(read) == ("" if "function" in start else "more")
