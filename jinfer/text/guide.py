"""Which tokens may come next in a reply: the thinking budget, then the answer's grammar or the tools'."""

import codecs
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from jinfer.errors import RequestError
from jinfer.text import lark
from jinfer.text.grammars import Grammars, bitmask
from jinfer.text.parser import END_THINK, THINK, ReplyParser, Syntax
from jinfer.text.scanner import Markers

_LONGEST_CHARACTER = 4  # bytes


@dataclass(frozen=True)
class Rules:
    """Matchers that have read nothing yet. Text is free wherever none applies."""

    first: Sequence[LLMatcher] = ()  # one of them holds from the first token
    answers: Sequence[LLMatcher] = ()  # one of them holds from the end of the thinking
    calls: LLMatcher | None = None  # holds from a call's opening tag
    budget: int = -1
    closing: Sequence[int] = ()  # the tokens that end the thinking when the budget is spent


class ReplyGuide:
    """It follows the reply with a parser of its own, so it sees the same phases as the reader on the other thread."""

    def __init__(self, grammars: Grammars, syntax: Syntax, rules: Rules) -> None:
        self._tokenizer, self._rules = grammars.tokenizer, rules
        self._vocabulary = grammars.vocabulary if rules.first or rules.answers or rules.calls else None
        self._parser, self._utf8 = ReplyParser(syntax), codecs.getincrementaldecoder("utf-8")("replace")
        self._parser.entered.clear()
        self._live, self._closing, self._thought = list(rules.first), deque(rules.closing), 0
        self._free_masks: dict[tuple[Markers, str], np.ndarray | None] = {}

    def allowed(self) -> np.ndarray | None:
        if self._live:
            masks = [np.frombuffer(matcher.compute_bitmask(), np.int32) for matcher in self._live]
            for matcher in self._live:
                _check(matcher)
            return np.bitwise_or.reduce(masks)
        if self._must_close():
            return bitmask(self._tokenizer.vocab_size, [self._closing[0]], allowed=True)
        scanner = self._parser.scanner
        key = scanner.awaited, scanner.text if scanner.awaited.all else ""
        if key not in self._free_masks:
            self._free_masks[key] = self._free_mask(*key)
        return self._free_masks[key]

    def accept(self, token: int) -> None:
        if self._live:
            self._live = _advance(self._live, [token])
            if self._parser.phase != "start":
                return
        elif self._must_close():
            self._closing.popleft()
        self._thought += self._parser.phase == "thinking"
        self._parser.push(self._utf8.decode(self._tokenizer.piece(token)))
        for phase, unread in self._parser.entered:
            if phase == "thinking":
                self._live = []
            elif not self._live and (matchers := self._matchers(is_call=phase == "calls")):
                self._bind(matchers, unread.encode() + self._utf8.getstate()[0])
        self._parser.entered.clear()

    def _bind(self, matchers: list[LLMatcher], begun: bytes) -> None:
        """If a tag in the middle of a token has begun no call, and none is due, the text stays free."""
        assert self._vocabulary
        tokens = self._vocabulary(begun)
        if self._rules.answers or _takes(matchers[0], tokens):
            self._live = _advance(matchers, tokens)

    def _matchers(self, *, is_call: bool) -> list[LLMatcher]:
        return [self._rules.calls] if is_call and self._rules.calls else list(self._rules.answers)

    def _must_close(self) -> bool:
        """A character that the budget would cut in two is let finish."""
        if self._parser.phase != "thinking" or self._rules.budget < 0 or not self._closing:
            return False
        grace = _LONGEST_CHARACTER - 1 if self._utf8.getstate()[0] else 0
        return self._thought >= self._rules.budget + grace

    def _free_mask(self, awaited: Markers, held: str) -> np.ndarray | None:
        """Free text may not end before a required answer, and no token may carry a marker on against the grammar."""
        if not (vocabulary := self._vocabulary):
            return None
        banned = list(vocabulary.end_ids) if self._rules.answers else []
        for marker in (marker for marker in awaited.all if marker.startswith(held)):
            if marker != THINK and (matchers := self._matchers(is_call=marker != END_THINK)):
                skipped = len(END_THINK) if marker == END_THINK else 0
                for token in vocabulary.longer_than(marker[len(held) :].encode()):
                    tokens = vocabulary((held.encode() + vocabulary.tokens[token])[skipped:])
                    banned += [] if any(_takes(matcher, tokens) for matcher in matchers) else [token]
        return bitmask(vocabulary.size, banned, allowed=False) if banned else None


def _takes(matcher: LLMatcher, tokens: list[int]) -> bool:
    return matcher.validate_tokens(tokens) == len(tokens)


def _advance(matchers: list[LLMatcher], tokens: list[int]) -> list[LLMatcher]:
    """Those that take `tokens`."""
    taking = [matcher for matcher in matchers if len(matchers) == 1 or _takes(matcher, tokens)] or matchers
    for matcher in taking:
        matcher.consume_tokens(tokens)
        _check(matcher)
    return taking


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise RequestError(f"the grammar cannot be followed: {lark.one_line(matcher.get_error())}")
