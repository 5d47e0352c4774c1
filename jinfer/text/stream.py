"""Turns a reply's tokens into text as they come."""

import codecs
from collections.abc import Iterable, Sequence

from jinfer.errors import RequestError
from jinfer.text.tokenizer import Tokenizer


def hold_back(text: str, markers: Iterable[str]) -> tuple[str, str]:
    """Cuts `text` in two, before the longest ending that more text could turn into one of `markers`."""
    cut = len(text)
    for marker in markers:
        start = max(0, len(text) - len(marker) + 1)
        while (start := text.find(marker[0], start, cut)) >= 0:
            if marker.startswith(text[start:]):
                cut = start
            start += 1
    return text[:cut], text[cut:]


class TextStream:
    """Its outputs join up to `tokenizer.decode(ids, continuation=True)`, cut before the first stop string.

    The first is the one that is complete first, or the longest of those, so token boundaries do not matter.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, Sequence) or not all(isinstance(string, str) for string in stop):
            raise RequestError("stop must be a string or a list of strings")
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        self._stop = [string for string in stop if string]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to send. After a stop string there is none."""
        return self._release(self._utf8.decode(self._tokenizer.piece(token_id)))

    def finish(self) -> str:
        """What was held back: a stop string that was never completed, and U+FFFD for a cut character."""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped_by is not None:
            return ""
        text, self._held = self._held + new, ""
        if found := [(start + len(stop), start, stop) for stop in self._stop if (start := text.find(stop)) >= 0]:
            _, start, self.stopped_by = min(found)
            return text[:start]
        text, self._held = hold_back(text, self._stop)
        return text
