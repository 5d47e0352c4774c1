"""Decides which tokens may come next in a reply, by its thinking budget, its answer's grammar and its tools."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from llguidance import LLMatcher

from jinfer.errors import RequestError
from jinfer.text.grammar.compiler import GrammarCompiler, bitmask
from jinfer.text.grammar.lookahead import ForkableParser, RewindableMatcher
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.parsing.scanner import Markers

_LONGEST_CHARACTER = 4  # bytes


class GrammarState(Protocol):
    """Narrows one request's choice of tokens. Its errors end that request.

    `allowed` is called before each sampling step, and `accept` for each token that is kept, unless it ends the reply.
    They run on different threads, but never at the same time.
    """

    def allowed(self, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        """Returns the mask for the next token, and then the mask after each draft. The state does not change.

        A mask is int32 [ceil(vocabulary / 32)], where bit t % 32 of word t // 32 allows token t; None allows all.
        The list stops short at a draft that its mask forbids, at an end token, or where it cannot look further.
        """

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Rules:
    """The fresh matchers for each part of a reply. Text is free wherever none applies."""

    first: Sequence[LLMatcher] = ()  # one of them holds from the first token
    answers: Sequence[LLMatcher] = ()  # one of them holds from the end of the thinking
    calls: LLMatcher | None = None  # holds from a call's opening tag
    budget: int = -1
    closing: Sequence[int] = ()  # the tokens that end the thinking when the budget is spent


class ReplyGrammar:
    """The `GrammarState` of one reply.

    It follows the reply with a parser of its own, so it sees the same phases as the output processor does.
    """

    def __init__(self, compiler: GrammarCompiler, reply_format: ReplyFormat, rules: Rules) -> None:
        self._tokenizer = compiler.tokenizer
        self._chat_format = reply_format.chat_format
        self._budget = rules.budget
        self._closing = rules.closing
        self._vocabulary = compiler.vocabulary if rules.first or rules.answers or rules.calls else None
        self._active = [RewindableMatcher(matcher) for matcher in rules.first]
        self._answers = [RewindableMatcher(matcher) for matcher in rules.answers]
        self._calls = [RewindableMatcher(rules.calls)] if rules.calls else []
        self._reader = ForkableParser(reply_format)
        self._thinking_tokens = 0
        self._closing_tokens = 0  # how many of `rules.closing` have been forced
        self._free_masks: dict[tuple[Markers, str], np.ndarray | None] = {}

    def allowed(self, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        masks = [self._mask()]
        if not len(drafts):
            return masks
        ahead = copy.copy(self)
        if self._needs_parser:
            ahead._reader = self._reader.fork()
        lengths = {matcher: matcher.length for matcher in (*self._active, *self._answers, *self._calls)}
        with contextlib.suppress(RequestError):
            for token in map(int, drafts):
                if not self._continues_reply(token, masks[-1]):
                    break
                ahead.accept(token)
                masks.append(ahead._mask())
        for matcher, length in lengths.items():
            matcher.rewind(length)
        return masks

    def accept(self, token: int) -> None:
        """Advances by one token. Fields are replaced, never changed in place, since `allowed` uses a shallow copy."""
        if self._active:
            self._active = _advance(self._active, [token])
        elif self._must_close_thinking():
            self._closing_tokens += 1
        if not self._needs_parser:
            return
        if self._reader.parser.phase == "thinking":
            self._thinking_tokens += 1
        for phase, unread in self._reader.push(self._tokenizer.piece(token)):
            if phase == "thinking":
                self._active = []
            elif not self._active:
                self._activate(self._matchers(is_call=phase == "calls"), unread.encode() + self._reader.pending)

    @property
    def _needs_parser(self) -> bool:
        """False once the grammar of the answer or of a call is active, since that holds to the end of the reply."""
        return not self._active or self._reader.parser.phase == "start"

    def _continues_reply(self, token: int, mask: np.ndarray | None) -> bool:
        if token in self._tokenizer.end_ids or not 0 <= token < self._tokenizer.vocab_size:
            return False
        word, bit = divmod(token, 32)
        return mask is None or bool(int(mask[word]) & (1 << bit))

    def _mask(self) -> np.ndarray | None:
        if self._active:
            return functools.reduce(np.bitwise_or, [matcher.mask() for matcher in self._active])
        if self._must_close_thinking():
            return bitmask(self._tokenizer.vocab_size, [self._closing[self._closing_tokens]], allowed=True)
        scanner = self._reader.parser.scanner
        held = scanner.text if scanner.awaited.all else ""
        key = scanner.awaited, held
        if key not in self._free_masks:
            self._free_masks[key] = self._free_mask(scanner.awaited, held)
        return self._free_masks[key]

    def _activate(self, matchers: list[RewindableMatcher], written: bytes) -> None:
        """Starts the matchers on what is already written.

        If a tag in the middle of a token has begun no call, and no answer is required, the text stays free.
        """
        if not matchers:
            return
        assert self._vocabulary
        tokens = self._vocabulary(written)
        if self._answers or matchers[0].accepts(tokens):
            self._active = _advance(matchers, tokens)

    def _matchers(self, *, is_call: bool) -> list[RewindableMatcher]:
        return self._calls if is_call and self._calls else self._answers

    def _must_close_thinking(self) -> bool:
        """Returns whether the thinking budget is spent. A character that it would cut in two may finish."""
        if self._reader.parser.phase != "thinking" or self._budget < 0 or self._closing_tokens == len(self._closing):
            return False
        slack = _LONGEST_CHARACTER - 1 if self._reader.pending else 0
        return self._thinking_tokens >= self._budget + slack

    def _free_mask(self, awaited: Markers, held: str) -> np.ndarray | None:
        """Returns the mask for free text, in which `held` may be the start of one of the `awaited` markers.

        The reply may not end before a required answer, and no token may run on past a marker against the grammar.
        """
        vocabulary = self._vocabulary
        if not vocabulary:
            return None
        banned = list(vocabulary.end_ids) if self._answers else []
        for marker in awaited.all:
            is_call = marker != self._chat_format.think_end
            matchers = self._matchers(is_call=is_call)
            if not matchers or not marker.startswith(held) or marker in (self._chat_format.think_start, "\n"):
                continue
            skipped = 0 if is_call else len(marker.encode())  # a call's grammar includes its marker
            for token in vocabulary.longer_than(marker[len(held) :].encode()):
                text = held.encode() + vocabulary.tokens[token]
                tokens = vocabulary(text[skipped:])
                if not any(matcher.accepts(tokens) for matcher in matchers):
                    banned.append(token)
        return bitmask(vocabulary.size, banned, allowed=False) if banned else None


def _advance(matchers: list[RewindableMatcher], tokens: list[int]) -> list[RewindableMatcher]:
    """Advances the matchers that accept `tokens`, and returns them. If none does, it raises the first one's error."""
    if len(matchers) > 1:
        matchers = [matcher for matcher in matchers if matcher.accepts(tokens)] or matchers
    for matcher in matchers:
        matcher.consume(tokens)
    return matchers
