"""DRY's sequence breakers: texts that no repeated run reaches across."""

import copy
import functools
import re
from collections.abc import Sequence

import numpy as np

from jinfer.options.sampling import MAX_DRY_RUN
from jinfer.text.tokenizer import Tokenizer


class TokenBytes:
    """The bytes of a vocabulary, which are gathered when they are first searched."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of(self, token: int) -> bytes:
        return self._tokenizer.piece(token, special=True) if token < self._tokenizer.vocab_size else b""

    def holding(self, texts: Sequence[bytes]) -> np.ndarray:
        """The tokens that hold the whole of one of these texts."""
        joined, ends = self._joined
        starts = [match.start() for text in texts for match in re.finditer(re.escape(text), joined)]
        return np.searchsorted(ends, starts, side="right")

    @functools.cached_property
    def _joined(self) -> tuple[bytes, np.ndarray]:
        pieces = [self.of(token) + b"\xff" for token in range(self._tokenizer.vocab_size)]  # no UTF-8 has that byte
        return b"".join(pieces), np.cumsum(list(map(len, pieces)))


class DryBreakers:
    """Follows one sequence. They are found in its text, so they may span tokens."""

    def __init__(self, spellings: TokenBytes, texts: Sequence[str], tokens: Sequence[int]) -> None:
        self._spellings, self._texts = spellings, [text.encode() for text in texts]
        self._tail, self._longest = b"", max(map(len, self._texts), default=1)
        self.spared = spellings.holding(self._texts)
        self.reach = 0  # tokens since one ended
        for token in tokens[-MAX_DRY_RUN - self._longest :]:
            self.accept(token)

    def reaches(self, drafts: Sequence[int]) -> list[int]:
        """`reach` as it is now, and as it would be after each draft in turn."""
        ahead, reaches = copy.copy(self), [self.reach]
        for token in drafts:
            ahead.accept(token)
            reaches.append(ahead.reach)
        return reaches

    def accept(self, token: int) -> None:
        seen = self._tail + self._spellings.of(token)
        ends = any(seen.find(text, max(0, len(self._tail) - len(text) + 1)) >= 0 for text in self._texts)
        self._tail, self.reach = seen[-self._longest :], 0 if ends else min(self.reach + 1, MAX_DRY_RUN)
