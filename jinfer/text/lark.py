"""Pieces of grammars in llguidance's dialect of Lark, and checks that need no model's vocabulary."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jinfer.errors import RequestError
from jinfer.text.schemas import MAX_REFERENCES, Schema, references

LIMITS = LLParserLimits(max_items_in_row=20_000, initial_lexer_fuel=10_000_000, verbose_errors=False)
MAX_UNORDERED = 64  # a rule's parameter has a bit for each argument that has been given

# Bounded, or a model that the grammar holds back can write white space for ever.
SPACE = r"( |\n{1,2}[ \t]{0,40})"
_JSON_OPTIONS = {"whitespace_pattern": SPACE, "lenient": True, "json_allow_general_unicode_escapes": True}
_HARMLESS = "Unknown format", "oneOf"  # an unknown format is only a note, and oneOf is taken as anyOf


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(alternatives) + ")"


def json_value(schema: Schema) -> str:
    if len(set(references(schema))) > MAX_REFERENCES:
        raise RequestError(f"a schema has more than the limit of {MAX_REFERENCES:,} different references")
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def grammar(rules: Iterable[str]) -> str:
    """Without forcing, the model chooses how fixed text is cut into tokens."""
    return "\n".join(['%llguidance {"no_forcing": true}', *rules])


def fault(rules: str, *, exact: bool) -> str | None:
    """Why `rules` do not compile or, if `exact`, would let through what their schemas forbid."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar([rules]), limits=LIMITS)
    faults = messages if failed else serious(messages) * exact
    return one_line(faults[0]) if faults else None


def serious(warnings: list[str]) -> list[str]:
    return [warning for warning in warnings if not warning.startswith(_HARMLESS)]


def fits(schema: Schema, text: bytes) -> bool:
    matcher = LLMatcher(_bytes(), grammar([f"start: {json_value(schema)}"]), log_level=0, limits=LIMITS)
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def one_line(message: str) -> str:
    """The cause in one of llguidance's errors, without the place in a grammar that the user never saw."""
    cause = re.split(r"\n +\d+ \| ", message, maxsplit=1)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): |\^\^+", "", cause).split())[:300]


def in_any_order(entries: list[Callable[[str], str]]) -> list[str]:
    """Alternatives that each take one of `entries` not yet taken. An entry is told the parameter to go on with."""
    return [
        f"{entry(f'set_bit({bit})')} %if bit_clear({bit})" if bit < MAX_UNORDERED else entry("_")
        for bit, entry in enumerate(entries)
    ]


def if_all(count: int) -> str:
    """The condition that the first `count` entries have been taken. A rule with a parameter must use it."""
    return f"%if is_ones([0:{min(count, MAX_UNORDERED)}])" if count else "%if bit_count_ge(_, 0)"


def unless_all(count: int) -> str:
    return f"%if not(is_ones([0:{count}]))" if count <= MAX_UNORDERED else ""


@functools.cache
def _bytes() -> Any:
    return LLTokenizer("byte")
