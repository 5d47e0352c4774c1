"""llama.cpp's GBNF as llguidance's Lark.

Terminals are greedy and GBNF is not, so llguidance's own converter, which makes terminals of some rules, changes
what a grammar means. Here the whole grammar is one terminal, which is fastest, or else each character is.
"""

import re
from graphlib import CycleError, TopologicalSorter

from jinfer.errors import RequestError
from jinfer.text.grammar.lark import literal
from jinfer.text.grammar.tail_calls import Token, without_right_recursion

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 24  # of brackets, of which llguidance takes 30
MAX_PARTS = 1 << 14  # rules, brackets and repetitions together

# A terminal is written out in full, so it has these bounds on rules within rules and on its size.
_CHAIN = 32
_TERMINAL_SIZE = 1 << 20

_TOKEN = re.compile(
    r"""(?P<space>(?:\s|\#[^\r\n]*)++) | (?P<head>[\w-]++)[ \t]*::= | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^\]\\]|\\.)++)\]
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}) | (?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{character: character for character in '\\"[]-'}}


def to_lark(source: str) -> list[str]:
    """Rules of which `answer` is the root."""
    if len(source) > MAX_CHARACTERS:
        raise RequestError(f"the grammar has {len(source):,} characters, over the limit of {MAX_CHARACTERS:,}")
    rules = _rules(source.removeprefix("\ufeff"))
    if len(rules) + sum(map(_parts, rules.values())) > MAX_PARTS:
        raise RequestError(f"the grammar has more than the limit of {MAX_PARTS:,} rules, brackets and repetitions")
    if missing := {"root"}.union(*_uses(rules).values()) - rules.keys():
        raise RequestError(f"the grammar has no rule {min(missing)[:80]!r}")
    for name, body in rules.items():
        _check(name, body)
    rules = without_right_recursion(rules)
    whole = _can_be_one_terminal(rules)
    names = {name: f"{'R' if whole else 'r'}{index}" for index, name in enumerate(rules)}
    bodies = (f"{names[name]}: {_body(body, names, whole)}" for name, body in rules.items())
    return [f"answer: {names['root']}", *bodies]


def _rules(source: str) -> dict[str, list[Token]]:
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


def _parts(body: list[Token]) -> int:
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
    for _ in range(_CHAIN):
        for name in sorter.get_ready():
            size = sum(sizes[text] if kind == "name" else len(text) for kind, text in rules[name])
            sizes[name] = size + _parts(rules[name]) * _TERMINAL_SIZE // MAX_PARTS
            sorter.done(name)
    return not sorter.is_active() and max(sizes.values()) <= _TERMINAL_SIZE


def _check(name: str, body: list[Token]) -> None:
    depth = 0
    last = "("
    for kind, text in [*body, ("mark", "")]:
        mark = text if kind == "mark" else kind
        depth += (mark == "(") - (mark == ")")
        if depth > MAX_NESTING:
            raise RequestError(f"the grammar's rule {name[:80]!r} is nested over the limit of {MAX_NESTING} levels")
        if depth < 0 or (depth and not mark) or (kind == "repeat" and last in ("(", "|", "repeat")):
            raise RequestError(f"the grammar's rule {name[:80]!r} has a bracket or a repetition out of place")
        last = mark


def _body(body: list[Token], names: dict[str, str], whole: bool) -> str:
    parts = []
    last = "("
    for kind, text in [*body, ("mark", "")]:
        mark = text if kind == "mark" else kind
        if mark in (")", "|", "") and last in ("(", "|"):
            parts.append('""')
        parts.append(_part(kind, text, names, whole))
        last = mark
    return " ".join(parts)


def _part(kind: str, text: str, names: dict[str, str], whole: bool) -> str:
    if kind == "name":
        return names[text]
    if kind == "text":
        plain = "".join(map(_character, _CHARACTER.findall(text)))
        return literal(plain) if whole or len(plain) < 2 else f"({' '.join(map(literal, plain))})"
    if kind == "set":
        spelled = _CHARACTER.findall(text.removeprefix("^"))
        inner = (
            "-" if each == "-" and 0 < index < len(spelled) - 1 else f"\\x{{{ord(_character(each)):x}}}"
            for index, each in enumerate(spelled)
        )
        return f"/[{'^' * text.startswith('^')}{''.join(inner)}]/"
    return "/(?s:.)/" if text == "." else "".join(text.split())


def _character(spelled: str) -> str:
    if len(spelled) == 2 and spelled[1] in _ESCAPES:
        return _ESCAPES[spelled[1]]
    code = ord(spelled) if len(spelled) == 1 else int(spelled[2:] or "-1", 16)
    if not 0 <= code < 0x110000 or 0xD800 <= code < 0xE000:
        raise RequestError(f"the grammar has the unknown character {spelled!a}")
    return chr(code)
