"""Escapes special tokens in a client's text, so that only the chat template can write them.

Escaping puts ESCAPE inside a token's spelling. The tokenizer then finds no special token there, and drops ESCAPE before
it encodes the text.
"""

import re
import secrets
from collections.abc import Iterable

from jinfer.text.strings import well_formed

# Digits pass unchanged through whatever a template does to text, such as `tojson` and `upper`.
ESCAPE = f"{secrets.randbelow(10**18):018}"

_MAX_PART = 64  # characters; a bound on the parts of a spelling that are looked for at the ends of a text
_NOT_A_WORD = re.compile(r"\W")


class Escaper:
    """Escapes the given spellings."""

    def __init__(self, spellings: Iterable[str]) -> None:
        spellings = sorted(spellings)
        self._by_initial: dict[str, list[str]] = {}
        for spelling in spellings:
            self._by_initial.setdefault(spelling[0], []).append(spelling)
        self._prefixes = {each[:size] for each in spellings for size in range(1, min(len(each), _MAX_PART))}
        self._suffixes = {each[-size:] for each in spellings for size in range(1, min(len(each), _MAX_PART))}
        self._interiors = "\n".join(each[1:-1] for each in spellings)

    def __call__(self, text: str) -> str:
        text = well_formed(text)
        for initial, spellings in self._by_initial.items():
            if initial in text:
                for spelling in spellings:
                    text = text.replace(spelling, initial + ESCAPE + spelling[1:])
        return self._escape_ends(text)

    def _escape_ends(self, text: str) -> str:
        """Escapes a part of a spelling at either end, which the template's own `<` or `>` could complete."""
        core = text.strip()
        if not _NOT_A_WORD.search(core):
            return text
        sizes = range(1, min(len(core) + 1, _MAX_PART))
        escaped = core
        if core in self._interiors or any(core[:size] in self._suffixes for size in sizes):
            escaped = ESCAPE + escaped
        if any(core[-size:] in self._prefixes for size in sizes):
            escaped += ESCAPE
        return text if escaped == core else text.replace(core, escaped, 1)


def unescape(text: str) -> str:
    return text.replace(ESCAPE, "")
