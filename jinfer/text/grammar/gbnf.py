"""Converts llama.cpp's GBNF to llguidance's Lark.

Terminals are greedy and GBNF is not, so llguidance's own converter, which makes terminals of some rules, changes
what a grammar means. Here the whole grammar is one terminal, which is fastest, or else each character is.
"""

import re
from graphlib import CycleError, TopologicalSorter

from jinfer.errors import RequestError
from jinfer.text.grammar.lark import literal
from jinfer.text.grammar.tail_calls import Token, nesting, without_right_recursion

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 24  # of brackets, of which llguidance takes 30
MAX_PARTS = 1 << 14  # rules, brackets and repetitions together

# A terminal is written out in full, so it has these bounds on rules within rules and on its size.
_MAX_TERMINAL_DEPTH = 32
_MAX_TERMINAL_SIZE = 1 << 20

_TOKEN = re.compile(
    r"""(?P<space>(?:\s|\#[^\r\n]*)++) | (?P<head>[\w-]++)[ \t]*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)++)\]
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{character: character for character in '\\"[]-'}}


def to_lark(source: str) -> list[str]:
    """Returns the Lark rules of a GBNF grammar. Their root is the rule `answer`."""
    if len(source) > MAX_CHARACTERS:
        raise RequestError(f"the grammar has {len(source):,} characters, over the limit of {MAX_CHARACTERS:,}")
    rules = _parse(source.removeprefix("\ufeff"))
    if len(rules) + sum(map(_count_parts, rules.values())) > MAX_PARTS:
        raise RequestError(f"the grammar has more than the limit of {MAX_PARTS:,} rules, brackets and repetitions")
    missing = {"root"}.union(*_uses(rules).values()) - rules.keys()
    if missing:
        raise RequestError(f"the grammar has no rule {min(missing)[:80]!r}")
    for name, body in rules.items():
        _check(name, body)
    rules = without_right_recursion(rules)
    is_terminal = _can_be_one_terminal(rules)
    letter = "R" if is_terminal else "r"  # in Lark, a name in upper case is a terminal
    names = {name: f"{letter}{index}" for index, name in enumerate(rules)}
    bodies = (f"{names[name]}: {_body(body, names, is_terminal)}" for name, body in rules.items())
    return [f"answer: {names['root']}", *bodies]


def _parse(source: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    at = 0
    body = None
    while at < len(source):
        token = _TOKEN.match(source, at)
        if not token or (body is None and token.lastgroup not in ("space", "head")):
            line = source.count("\n", 0, at) + 1
            raise RequestError(f"the grammar is not GBNF at line {line}: {source[at : at + 40]!r}")
        at = token.end()
        kind = str(token.lastgroup)
        if kind == "head":
            body = rules[token[kind]] = []
        elif kind != "space" and body is not None:
            body.append((kind, token[kind]))
    return rules


def _count_parts(body: list[Token]) -> int:
    return sum(kind == "repeat" or (kind, text) == ("mark", "(") for kind, text in body)


def _uses(rules: dict[str, list[Token]]) -> dict[str, set[str]]:
    return {name: {text for kind, text in body if kind == "name"} for name, body in rules.items()}


def _can_be_one_terminal(rules: dict[str, list[Token]]) -> bool:
    sorter = TopologicalSorter(_uses(rules))
    sizes: dict[str, int] = {}
    try:
        sorter.prepare()
    except CycleError:
        return False
    for _ in range(_MAX_TERMINAL_DEPTH):
        for name in sorter.get_ready():
            size = sum(sizes[text] if kind == "name" else len(text) for kind, text in rules[name])
            sizes[name] = size + _count_parts(rules[name]) * _MAX_TERMINAL_SIZE // MAX_PARTS
            sorter.done(name)
    return not sorter.is_active() and max(sizes.values()) <= _MAX_TERMINAL_SIZE


def _check(name: str, body: list[Token]) -> None:
    """Checks a rule's brackets and repetitions."""
    depth = 0
    last = "("
    for kind, text in [*body, ("mark", "")]:
        mark = text if kind == "mark" else kind
        depth += nesting((kind, text))
        if depth > MAX_NESTING:
            raise RequestError(f"the grammar's rule {name[:80]!r} is nested over the limit of {MAX_NESTING} levels")
        if depth < 0 or (depth and not mark) or (kind == "repeat" and last in ("(", "|", "repeat")):
            raise RequestError(f"the grammar's rule {name[:80]!r} has a bracket or a repetition out of place")
        last = mark


def _body(body: list[Token], names: dict[str, str], is_terminal: bool) -> str:
    parts = []
    last = "("
    for kind, text in [*body, ("mark", "")]:
        mark = text if kind == "mark" else kind
        if mark in (")", "|", "") and last in ("(", "|"):
            parts.append('""')
        parts.append(_part(kind, text, names, is_terminal))
        last = mark
    return " ".join(parts)


def _part(kind: str, text: str, names: dict[str, str], is_terminal: bool) -> str:
    if kind == "name":
        return names[text]
    if kind == "text":
        plain = "".join(map(_character, _CHARACTER.findall(text)))
        if is_terminal or len(plain) < 2:
            return literal(plain)
        return f"({' '.join(map(literal, plain))})"
    if kind == "set":
        return _character_class(text)
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _character_class(text: str) -> str:
    pieces = ["^"] if text.startswith("^") else []
    spellings = _CHARACTER.findall(text.removeprefix("^"))
    for index, spelled in enumerate(spellings):
        is_range = spelled == "-" and 0 < index < len(spellings) - 1
        pieces.append("-" if is_range else f"\\x{{{ord(_character(spelled)):x}}}")
    return f"/[{''.join(pieces)}]/"


def _character(spelled: str) -> str:
    if len(spelled) == 2 and spelled[1] in _ESCAPES:
        return _ESCAPES[spelled[1]]
    code = ord(spelled) if len(spelled) == 1 else int(spelled[2:] or "-1", 16)
    if not 0 <= code < 0x110000 or 0xD800 <= code < 0xE000:
        raise RequestError(f"the grammar has the unknown character {spelled!a}")
    return chr(code)
