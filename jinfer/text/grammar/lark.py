"""Helpers that write and compile grammars in llguidance's dialect of Lark."""

import functools
import json
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from jinfer.errors import RequestError
from jinfer.text.schemas import MAX_UNFOLDED_DEPTH, Schema, depth, references

_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=500_000, initial_lexer_fuel=10_000_000, verbose_errors=False
)
MAX_UNORDERED = 64  # a rule's parameter has a bit for each argument that has been given

_STACK_BYTES = 1 << 28
_stack_lock = threading.Lock()

T = TypeVar("T")

# Bounded, or a model that the grammar holds back can write white space for ever.
SPACE = r"( |\n{1,2}[ \t]{0,40})"
_JSON_OPTIONS = {"whitespace_pattern": SPACE, "lenient": True, "json_allow_general_unicode_escapes": True}
_HARMLESS = "Unknown format", "oneOf"  # an unknown format is only a note, and oneOf is taken as anyOf


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def any_of(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(alternatives) + ")"


def json_value(schema: Schema) -> str:
    """Returns the Lark expression for JSON that fits a schema."""
    if len(set(references(schema))) * depth(schema) > MAX_UNFOLDED_DEPTH:
        raise RequestError(
            f"a schema's depth times its different references is over the limit of {MAX_UNFOLDED_DEPTH:,}"
        )
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def compile_rules(rules: str, vocabulary: LLTokenizer | None = None) -> LLMatcher:
    """Returns a matcher, perhaps in error, over a vocabulary or else over bytes.

    No tokens are forced, so the model may tokenize fixed text as it likes.
    """
    grammar = '%llguidance {"no_forcing": true}\n' + rules
    return _on_deep_stack(lambda: LLMatcher(vocabulary or _bytes(), grammar, log_level=0, limits=_LIMITS))


def compile_error(matcher: LLMatcher, *, exact: bool) -> str | None:
    """Returns why a grammar did not compile or, if it must be `exact`, would let through what its schemas forbid."""
    if matcher.is_error():
        error = matcher.get_error()
        return "it is too large" if "symbols.len()" in error else one_line(error)
    if exact:
        for warning in matcher.get_grammar_warnings():
            if not warning.startswith(_HARMLESS):
                return one_line(warning)
    return None


def fits(schema: Schema, text: bytes) -> bool:
    matcher = compile_rules(f"start: {json_value(schema)}")
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()


def one_line(message: str) -> str:
    """Returns the cause in one of llguidance's errors, without its place in a grammar that the user never saw."""
    cause = re.split(r"\n +\d+ \| ", message, maxsplit=1)[0]
    return " ".join(re.sub(r"^at \d+\(\d+\): |\^\^+", "", cause).split())[:300]


def in_any_order(entries: Iterable[Callable[[str], str]]) -> list[str]:
    """Returns alternatives that each take one of the `entries` that has not been taken yet.

    The rule's parameter has a bit for each entry. An entry is called with the parameter that holds after it.
    """
    return [
        f"{entry(f'set_bit({bit})')} %if bit_clear({bit})" if bit < MAX_UNORDERED else entry("_")
        for bit, entry in enumerate(entries)
    ]


def if_all(count: int) -> str:
    """Returns the condition that the first `count` entries are taken. A rule with a parameter must use it."""
    return f"%if is_ones([0:{min(count, MAX_UNORDERED)}])" if count else "%if bit_count_ge(_, 0)"


def unless_all(count: int) -> str:
    return f"%if not(is_ones([0:{count}]))" if count <= MAX_UNORDERED else ""


def _on_deep_stack(function: Callable[[], T]) -> T:
    """Calls `function` on a thread with a large stack.

    llguidance recurses along rules and references, and a usual stack overflows, fatally, after some 2,000.
    """
    with ThreadPoolExecutor(1, "jinfer-grammar") as thread:
        with _stack_lock:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(function)
            finally:
                threading.stack_size(usual)
        return result.result()


@functools.cache
def _bytes() -> Any:
    return LLTokenizer("byte")
