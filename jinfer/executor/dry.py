"""The sequence breakers of the DRY sampler: texts that no repeated run reaches across."""

import copy
import functools
import re
from collections.abc import Sequence

import numpy as np

from jinfer.options.sampling import MAX_DRY_RUN
from jinfer.text.tokenizer import Tokenizer


class TokenBytes:
    """The bytes of a vocabulary's tokens. They are gathered when they are first searched."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def of(self, token: int) -> bytes:
        return self._tokenizer.piece(token, special=True) if token < self._tokenizer.vocab_size else b""

    def containing(self, texts: Sequence[bytes]) -> np.ndarray:
        """Returns the tokens that contain the whole of one of these texts."""
        joined, ends = self._joined
        starts = [match.start() for text in texts for match in re.finditer(re.escape(text), joined)]
        return np.searchsorted(ends, starts, side="right")

    @functools.cached_property
    def _joined(self) -> tuple[bytes, np.ndarray]:
        pieces = [self.of(token) + b"\xff" for token in range(self._tokenizer.vocab_size)]  # no UTF-8 has that byte
        return b"".join(pieces), np.cumsum([len(piece) for piece in pieces])


class DryBreakers:
    """Tracks the last breaker in one sequence. Breakers are found in its text, so they may span tokens."""

    def __init__(self, token_bytes: TokenBytes, texts: Sequence[str], tokens: Sequence[int]) -> None:
        self._token_bytes = token_bytes
        self._texts = [text.encode() for text in texts]
        self._longest = max(map(len, self._texts), default=1)
        self._tail = b""  # the last bytes of the sequence
        self.spared = token_bytes.containing(self._texts)  # the tokens that DRY never penalizes
        self.reach = 0  # the tokens since a breaker ended
        for token in tokens[-MAX_DRY_RUN - self._longest :]:
            self.accept(token)

    def reaches(self, drafts: Sequence[int]) -> list[int]:
        """Returns `reach` as it is now, and as it would be after each draft token in turn."""
        ahead = copy.copy(self)
        reaches = [self.reach]
        for token in drafts:
            ahead.accept(token)
            reaches.append(ahead.reach)
        return reaches

    def accept(self, token: int) -> None:
        seen = self._tail + self._token_bytes.of(token)
        ends_breaker = any(seen.find(text, max(0, len(self._tail) - len(text) + 1)) >= 0 for text in self._texts)
        self._tail = seen[-self._longest :]
        self.reach = 0 if ends_breaker else min(self.reach + 1, MAX_DRY_RUN)
