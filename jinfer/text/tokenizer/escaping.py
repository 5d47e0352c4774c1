"""Keeps a client's text from becoming special tokens, which only the chat template may write.

Escaping puts ESCAPE inside a token's spelling. The tokenizer then finds no special token there, and drops ESCAPE before
it encodes the text.

Escaping a template's input is not enough, since a template deletes, joins and wraps text. So the spellings that it
starts out with are signed, and in its output every spelling without a signature is escaped.
"""

import itertools
import re
import secrets
from collections.abc import Collection, Iterable

from jinfer.text.strings import well_formed

# Digits pass unchanged through whatever a template does to text, such as `tojson` and `upper`.
ESCAPE, _SIGNATURE, _OPENING = (str(10**17 + secrets.randbelow(9 * 10**17)) for _ in range(3))
_OPENINGS = re.compile(rf"{_OPENING}(\d{{8}})")  # the number tells a template's openings apart
_MAX_SPELLING = 256  # characters; a bound on the spellings that a template can join from pieces

_REPLACEMENTS_AT_ONCE = 1 << 16

Join = tuple[str, str]  # the number of an opening, and the spelling that came of it


class Escaper:
    """Escapes the given spellings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        # A vocabulary may have a thousand reserved tokens, which one search for their common start rules out.
        self._by_start: dict[str, list[str]] = {}
        for spelling in spellings:
            self._by_start.setdefault(spelling[:4], []).append(spelling)
        self._initials = {start[0] for start in self._by_start}

    def __call__(self, text: str) -> str:
        text = well_formed(text)
        for spelling in self.found_in(text):
            text = _replace(text, spelling, spelling[0] + ESCAPE + spelling[1:])
        return text

    def found_in(self, text: str) -> list[str]:
        """Lists the spellings that `text` holds, the longest first."""
        if not any(initial in text for initial in self._initials):
            return []
        groups = [group for start, group in self._by_start.items() if start in text]
        found = [spelling for group in groups for spelling in group if spelling in text]
        return sorted(found, key=lambda spelling: (-len(spelling), spelling))


class Signer:
    """Signs the spellings in a template's own text, and escapes all others in its output.

    A template may also join a spelling from pieces, as in `'<|' + role + '|>'`. The start of such a spelling is an
    opening. Each opening gets a number, so that the caller can say which joins to trust.
    """

    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = frozenset(spellings)
        self._escaper = Escaper(spellings)
        self._sizes = sorted({len(each) for each in spellings if len(each) <= _MAX_SPELLING}, reverse=True)
        self._starts = {each[:size] for each in spellings for size in range(1, min(len(each), _MAX_SPELLING))}
        self._numbers = itertools.count()

    def sign(self, text: str) -> str:
        for spelling in self._escaper.found_in(text):
            text = text.replace(spelling, spelling[:-1] + _SIGNATURE + spelling[-1])
        return text

    def sign_piece(self, text: str) -> str:
        """Signs a template's text, and numbers the openings at its end or before a `%s` or `{}`."""
        pieces = re.split(r"(?=%[sd(]|\{\w*\})", self.sign(text))
        return "".join(map(self._with_opening, pieces))

    def joins(self, output: str) -> set[Join]:
        """Finds the spellings that start at an opening."""
        return {join for join in map(self._join_at, _OPENINGS.finditer(output)) if join}

    def finish(self, output: str, trusted: Collection[Join]) -> str:
        """Escapes every spelling that is neither signed nor a trusted join, and takes the signatures out."""
        output = _OPENINGS.sub(lambda opening: _SIGNATURE if self._join_at(opening) in trusted else "", output)
        return self._escaper(output).replace(_SIGNATURE, "")

    def _with_opening(self, text: str) -> str:
        for start in range(max(0, len(text) - max(self._sizes, default=0)), len(text)):
            if text[start:] in self._starts:
                return f"{text[: start + 1]}{_OPENING}{next(self._numbers):08}{text[start + 1 :]}"
        return text

    def _join_at(self, opening: re.Match[str]) -> Join | None:
        initial = opening.string[opening.start() - 1 : opening.start()]
        text = initial + opening.string[opening.end() : opening.end() + _MAX_SPELLING]
        for size in self._sizes:
            if text[:size] in self._spellings:
                return opening[1], text[:size]
        return None


def _replace(text: str, old: str, new: str) -> str:
    """Does what `str.replace` does, in calls that are short enough not to hold the GIL for long."""
    pieces = []
    while len(runs := text.split(old, _REPLACEMENTS_AT_ONCE)) > _REPLACEMENTS_AT_ONCE:
        text = runs.pop()
        pieces.append(new.join(runs))
    return new.join([*pieces, *runs])


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")


def without_escapes(text: str) -> str:
    """Takes escapes, signatures and openings out of what a template has said, as in an error."""
    return _OPENINGS.sub("", unescape(text).replace(_SIGNATURE, ""))
