"""Closes the thinking of a model that tries to end its reply there, so that an answer follows."""

from collections.abc import Sequence

import numpy as np

from jinfer.text.grammar.compiler import bitmask
from jinfer.text.grammar.lookahead import ForkableParser
from jinfer.text.grammar.state import GrammarState
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.tokenizer import Tokenizer

_CHUNK_TOKENS = 64


def close_thinking(
    tokenizer: Tokenizer, reply_format: ReplyFormat, reply: Sequence[int], grammar: GrammarState | None
) -> GrammarState | None:
    """Returns the grammar with which the reply goes on, or None if it is not thinking and may end."""
    reader = ForkableParser(reply_format)
    for start in range(0, len(reply), _CHUNK_TOKENS):
        reader.push(b"".join(map(tokenizer.piece, reply[start : start + _CHUNK_TOKENS])))
        if reader.parser.phase in ("answer", "calls"):
            break
    if reader.parser.phase != "thinking":
        return None
    return ClosingGrammar(tokenizer, reply_format.chat_format.thinking_closing, grammar)


class ClosingGrammar:
    """Forces the closing tag, forbids the end until the answer has begun, and then defers to `inner`."""

    def __init__(self, tokenizer: Tokenizer, closing: str, inner: GrammarState | None) -> None:
        self._tokenizer = tokenizer
        self._inner = inner
        self._forced = tokenizer.encode(closing)
        self._has_answer = False

    def allowed(self, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        if self._forced:
            return [bitmask(self._tokenizer.vocab_size, self._forced[:1], allowed=True)]
        if self._has_answer:
            return self._inner.allowed(drafts) if self._inner else [None] * (1 + len(drafts))
        no_end = bitmask(self._tokenizer.vocab_size, self._tokenizer.end_ids, allowed=False)
        mask = self._inner.allowed()[0] if self._inner else None
        return [no_end if mask is None else no_end & mask]

    def accept(self, token: int) -> None:
        if self._inner:
            self._inner.accept(token)
        if self._forced:
            del self._forced[0]
        elif self._tokenizer.piece(token).strip():
            self._has_answer = True
