"""Which tokens may come next in a reply: the thinking budget, then the answer's grammar or the tools'."""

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
from jinfer.text.parsing.parser import END_THINK, THINK, ReplyFormat
from jinfer.text.parsing.scanner import Markers

_LONGEST_CHARACTER = 4  # bytes


class GrammarState(Protocol):
    """Narrows one request's choice of tokens. Its errors end that request.

    `allowed` is called before each round of draws, and `accept` for each token that is kept, unless it ends the reply.
    They run on different threads, but never at the same time.
    """

    def allowed(self, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        """The mask for the next token, then the mask after each draft in turn. It leaves the guide as it was.

        A mask is int32 [ceil(vocabulary / 32)], where bit t % 32 of word t // 32 allows token t; None allows all.
        The list stops short at a draft that its mask forbids, at an end token, or where the guide cannot look further.
        """

    def accept(self, token: int) -> None: ...


@dataclass(frozen=True)
class Rules:
    """Matchers that have read nothing yet. Text is free wherever none applies."""

    first: Sequence[LLMatcher] = ()  # one of them holds from the first token
    answers: Sequence[LLMatcher] = ()  # one of them holds from the end of the thinking
    calls: LLMatcher | None = None  # holds from a call's opening tag
    budget: int = -1
    closing: Sequence[int] = ()  # the tokens that end the thinking when the budget is spent


class ReplyGrammar:
    """It follows the reply with a parser of its own, so it sees the same phases as the reader on the other thread."""

    def __init__(self, grammars: GrammarCompiler, syntax: ReplyFormat, rules: Rules) -> None:
        self._tokenizer, self._budget, self._closing = grammars.tokenizer, rules.budget, rules.closing
        self._vocabulary = grammars.vocabulary if rules.first or rules.answers or rules.calls else None
        self._live, self._answers = (
            list(map(RewindableMatcher, rules.first)),
            list(map(RewindableMatcher, rules.answers)),
        )
        self._calls = [RewindableMatcher(rules.calls)] if rules.calls else []
        self._follower, self._thought, self._closed = ForkableParser(syntax), 0, 0
        self._free_masks: dict[tuple[Markers, str], np.ndarray | None] = {}

    def allowed(self, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        masks = [self._mask()]
        if not len(drafts):
            return masks
        ahead = copy.copy(self)
        if self._parses:
            ahead._follower = self._follower.fork()
        lengths = {trail: trail.length for trail in (*self._live, *self._answers, *self._calls)}
        with contextlib.suppress(RequestError):
            for token in map(int, drafts):
                if not self._goes_on(token, masks[-1]):
                    break
                ahead.accept(token)
                masks.append(ahead._mask())
        for trail, length in lengths.items():
            trail.rewind(length)
        return masks

    def accept(self, token: int) -> None:
        """Fields are replaced and never changed in place, since `allowed` calls this on a shallow copy."""
        if self._live:
            self._live = _advance(self._live, [token])
        elif self._must_close():
            self._closed += 1
        if not self._parses:
            return
        self._thought += self._follower.parser.phase == "thinking"
        for phase, unread in self._follower.push(self._tokenizer.piece(token)):
            if phase == "thinking":
                self._live = []
            elif not self._live and (trails := self._trails(is_call=phase == "calls")):
                self._bind(trails, unread.encode() + self._follower.pending)

    @property
    def _parses(self) -> bool:
        """Once the answer or a call is bound, its grammar holds to the end of the reply."""
        return not self._live or self._follower.parser.phase == "start"

    def _goes_on(self, token: int, mask: np.ndarray | None) -> bool:
        if token in self._tokenizer.end_ids or not 0 <= token < self._tokenizer.vocab_size:
            return False
        return mask is None or bool(int(mask[token // 32]) >> token % 32 & 1)

    def _mask(self) -> np.ndarray | None:
        if self._live:
            return functools.reduce(np.bitwise_or, [trail.mask() for trail in self._live])
        if self._must_close():
            return bitmask(self._tokenizer.vocab_size, [self._closing[self._closed]], allowed=True)
        scanner = self._follower.parser.scanner
        key = scanner.awaited, scanner.text if scanner.awaited.all else ""
        if key not in self._free_masks:
            self._free_masks[key] = self._free_mask(*key)
        return self._free_masks[key]

    def _bind(self, trails: list[RewindableMatcher], begun: bytes) -> None:
        """If a tag in the middle of a token has begun no call, and none is due, the text stays free."""
        assert self._vocabulary
        tokens = self._vocabulary(begun)
        if self._answers or trails[0].takes(tokens):
            self._live = _advance(trails, tokens)

    def _trails(self, *, is_call: bool) -> list[RewindableMatcher]:
        return self._calls if is_call and self._calls else self._answers

    def _must_close(self) -> bool:
        """A character that the budget would cut in two is let finish."""
        if self._follower.parser.phase != "thinking" or self._budget < 0 or self._closed == len(self._closing):
            return False
        return self._thought >= self._budget + (_LONGEST_CHARACTER - 1 if self._follower.pending else 0)

    def _free_mask(self, awaited: Markers, held: str) -> np.ndarray | None:
        """Free text may not end before a required answer, and no token may carry a marker on against the grammar."""
        if not (vocabulary := self._vocabulary):
            return None
        banned = list(vocabulary.end_ids) if self._answers else []
        for marker in (marker for marker in awaited.all if marker.startswith(held)):
            if marker not in (THINK, "\n") and (trails := self._trails(is_call=marker != END_THINK)):
                skipped = len(END_THINK) if marker == END_THINK else 0
                for token in vocabulary.longer_than(marker[len(held) :].encode()):
                    tokens = vocabulary((held.encode() + vocabulary.tokens[token])[skipped:])
                    banned += [] if any(trail.takes(tokens) for trail in trails) else [token]
        return bitmask(vocabulary.size, banned, allowed=False) if banned else None


def _advance(trails: list[RewindableMatcher], tokens: list[int]) -> list[RewindableMatcher]:
    """Those that take `tokens`."""
    taking = [trail for trail in trails if len(trails) == 1 or trail.takes(tokens)] or trails
    for trail in taking:
        trail.read(tokens)
    return taking
