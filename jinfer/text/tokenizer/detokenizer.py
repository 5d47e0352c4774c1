"""Turns a reply's tokens into text as they come."""

import codecs

from jinfer.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one token at a time. Its outputs join up to `tokenizer.decode(ids, continuation=True)`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        return self._utf8.decode(self._tokenizer.piece(token_id))

    def finish(self) -> str:
        """Returns U+FFFD if a character was cut."""
        return self._utf8.decode(b"", final=True)
