"""Finds an earlier copy of a sequence's last tokens, in a time that does not grow with the sequence."""

import numpy as np

_ENTRIES_PER_KEY = 2  # at the least; a newer key takes the entry of an older one
_MIN_ENTRIES = 4096


class NgramIndex:
    """A hash table from the n-grams of a few sizes to the position after their latest copy.

    It does not check for collisions, so the caller compares the tokens. An n-gram counts once it has `min_hits` copies.
    """

    def __init__(self, sizes: tuple[int, ...], min_hits: int = 1) -> None:
        self._width = max(sizes)
        self._min_hits = min_hits
        # A hash is the product of the last `width` tokens with a column of odd factors, which are 0 before the n-gram.
        factors = np.random.default_rng(0).integers(1 << 63, size=(self._width, len(sizes)), dtype=np.uint64) * 2 + 1
        is_in_ngram = np.arange(self._width, 0, -1)[:, None] <= sizes
        self._factors = np.where(is_in_ngram, factors, np.uint64(0))
        self._positions = np.zeros(0, np.int32)
        self._hits = np.zeros(0, np.int32)
        self._indexed = 0  # tokens that end a key in the table

    def find(self, tokens: list[int]) -> list[int]:
        """Returns positions that may follow a copy of the end of `tokens`, which has only grown since the last call."""
        needed = _ENTRIES_PER_KEY * len(tokens) * self._factors.shape[1]
        if needed > len(self._positions):
            self._clear(bits=max(needed, _MIN_ENTRIES).bit_length())
        first = self._indexed
        padding = [0] * (self._width - 1 - first)
        recent = np.array(padding + tokens[max(0, first + 1 - self._width) :], np.uint64)
        windows = np.ndarray((len(tokens) - first, self._width), np.uint64, recent, strides=(8, 8))
        entries = (windows @ self._factors >> self._shift).view(np.int64)
        self._positions[entries[:-1]] = np.arange(first + 1, len(tokens))[:, None]
        self._indexed = len(tokens) - 1
        last = entries[-1]
        if self._min_hits > 1:
            np.add.at(self._hits, entries[:-1], 1)
            last = last[self._hits[last] >= self._min_hits]
        return [position for position in self._positions[last].tolist() if position]

    def _clear(self, bits: int) -> None:
        self._positions = np.zeros(1 << bits, np.int32)
        self._hits = np.zeros(1 << bits, np.int32)
        self._shift = np.uint64(64 - bits)
        self._indexed = 0
