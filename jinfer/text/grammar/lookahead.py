"""Lets a grammar try draft tokens and come back, with a matcher that rewinds and a parser that forks."""

import codecs
import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher

from jinfer.errors import RequestError
from jinfer.text.grammar import lark
from jinfer.text.parsing.parser import Checkpoint, Phase, ReplyParser
from jinfer.text.parsing.reply_format import ReplyFormat

_Utf8 = codecs.getincrementaldecoder("utf-8")


class RewindableMatcher:
    """An llguidance matcher that can go back to any earlier length, even after an error."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._origin = matcher
        self._matcher = matcher.deep_copy()
        self._tokens: list[int] = []

    @property
    def length(self) -> int:
        return len(self._tokens)

    def mask(self) -> np.ndarray:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check()
        return mask

    def accepts(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def consume(self, tokens: list[int]) -> None:
        self._tokens += tokens
        self._matcher.consume_tokens(tokens)
        self._check()

    def rewind(self, length: int) -> None:
        """Goes back to `length` tokens. A matcher that has failed cannot roll back, so it reads everything again."""
        extra = self.length - length
        if extra:
            del self._tokens[length:]
            self._matcher.rollback(extra)
            # llguidance keeps its last mask by lexer state and depth, even past a rollback. This one replaces it.
            self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._matcher = self._origin.deep_copy()
            self._matcher.consume_tokens(self._tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the grammar cannot be followed: {lark.one_line(self._matcher.get_error())}")


class ForkableParser:
    """Parses a reply's bytes. A generator cannot be copied, so a fork replays from the last checkpoint."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._reply_format = reply_format
        self._utf8 = _Utf8("replace")
        self._checkpoint: Checkpoint | None = None
        self._since_checkpoint = ""
        self.parser = self._catch_up()

    @property
    def pending(self) -> bytes:
        """The bytes of an unfinished character."""
        return self._utf8.getstate()[0]

    def push(self, piece: bytes) -> list[tuple[Phase, str]]:
        """Reads a token's bytes. Returns the phases that it enters, each with the text that was then unread."""
        self.parser.entered = []
        text = self._utf8.decode(piece)
        self.parser.push(text)
        if self.parser.checkpoint:
            self._checkpoint = self.parser.checkpoint
            self._since_checkpoint = self.parser.scanner.text
        else:
            self._since_checkpoint += text
        return self.parser.entered

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork.parser = self._catch_up()
        fork._utf8 = copy.copy(self._utf8)
        return fork

    def _catch_up(self) -> ReplyParser:
        parser = ReplyParser(self._reply_format, self._checkpoint)
        parser.push(self._since_checkpoint)
        return parser
