"""Finds an earlier copy of a text's last tokens, in a time that does not grow with the text."""

import numpy as np

_SLOTS_PER_KEY = 2  # at the least; a newer key takes the slot of an older one
_LEAST_SLOTS = 4096


class NgramIndex:
    """A hash table from the n-grams of a few sizes to the token after their latest copy. It is not checked for
    collisions, so a caller compares the tokens."""

    def __init__(self, sizes: tuple[int, ...], least_copies: int = 1) -> None:
        self._width, self._least_copies = max(sizes), least_copies
        factors = np.random.default_rng(0).integers(1 << 63, size=(self._width, len(sizes)), dtype=np.uint64) * 2 + 1
        self._factors = factors * (np.arange(self._width, 0, -1)[:, None] <= sizes)
        self._followers = self._copies = np.zeros(0, np.int32)
        self._indexed = 0  # tokens that end a key in the table

    def find(self, tokens: list[int]) -> list[int]:
        """Positions that may follow a copy of the end of `tokens`, which has only grown since the last call."""
        if (keys := _SLOTS_PER_KEY * len(tokens) * self._factors.shape[1]) > len(self._followers):
            self._clear(max(keys, _LEAST_SLOTS).bit_length())
        first = self._indexed
        window = np.array([0] * (self._width - 1 - first) + tokens[max(0, first + 1 - self._width) :], np.uint64)
        grams = np.ndarray((len(tokens) - first, self._width), np.uint64, window, strides=(8, 8))
        slots = (grams @ self._factors >> self._shift).view(np.int64)
        self._followers[slots[:-1]] = np.arange(first + 1, len(tokens))[:, None]
        self._indexed, last = len(tokens) - 1, slots[-1]
        if self._least_copies > 1:
            np.add.at(self._copies, slots[:-1], 1)
            last = last[self._copies[last] >= self._least_copies]
        return [position for position in self._followers[last].tolist() if position]

    def _clear(self, bits: int) -> None:
        self._followers, self._copies = np.zeros(1 << bits, np.int32), np.zeros(1 << bits, np.int32)
        self._shift, self._indexed = np.uint64(64 - bits), 0
