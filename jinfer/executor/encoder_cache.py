"""Encodes images between steps, just ahead of the prefills that need them, and keeps the latest embeddings."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace

import numpy as np

from jinfer.executor.inputs import SequenceView
from jinfer.multimodal.mrope import overlapping
from jinfer.multimodal.tiles import ImageTile, PlacedTile

Encoding = Generator[None, None, np.ndarray]  # yields between small pieces of work, and returns embeddings [tokens, D]


class EncoderCache:
    """An LRU cache of image embeddings. Its `capacity` in tokens must cover one step of every running sequence."""

    def __init__(self, encode: Callable[[ImageTile], Encoding], step_tokens: int, capacity: int) -> None:
        self._encode = encode
        self._step_tokens = step_tokens
        self._free = capacity
        self._embeddings: OrderedDict[ImageTile, np.ndarray] = OrderedDict()  # the least recently needed first
        self._in_progress: dict[ImageTile, Encoding] = {}  # at most one

    def missing(self, sequences: Iterable[SequenceView]) -> dict[SequenceView, list[ImageTile]]:
        """Returns the tiles that each sequence lacks for its next step. Those that are cached count as just used."""
        missing: dict[SequenceView, list[ImageTile]] = {}
        for sequence in sequences:
            for _, tile in _tiles_within(sequence, sequence.computed, sequence.computed + self._step_tokens):
                if tile in self._embeddings:
                    self._embeddings.move_to_end(tile)
                else:
                    missing.setdefault(sequence, []).append(tile)
        return missing

    def encode(self, sequences: Sequence[SequenceView], seconds: float) -> None:
        """Encodes missing tiles for about so long, or until none is missing."""
        deadline = time.perf_counter() + seconds
        while (tile := self._next_tile(sequences)) and time.perf_counter() < deadline:
            if tile not in self._in_progress:
                self._in_progress = {tile: self._encode(tile)}
            try:
                next(self._in_progress[tile])
            except StopIteration as end:
                self._in_progress.clear()
                self._store(tile, end.value)

    def embeddings(self, sequence: SequenceView, start: int, end: int) -> list[tuple[int, np.ndarray]]:
        """Returns the image embeddings between these positions, each run with its distance from `start`."""
        return [
            (max(0, first - start), self._embeddings[tile][max(0, start - first) : end - first])
            for first, tile in _tiles_within(sequence, start, end)
        ]

    def _next_tile(self, sequences: Iterable[SequenceView]) -> ImageTile | None:
        """Returns the tile in progress if that is still needed, and otherwise the first that is missing."""
        tiles = list(itertools.chain(*self.missing(sequences).values()))
        for tile in tiles:
            if tile in self._in_progress:
                return tile
        return tiles[0] if tiles else None

    def _store(self, tile: ImageTile, embeddings: np.ndarray) -> None:
        self._free -= len(embeddings)
        while self._free < 0:
            _, evicted = self._embeddings.popitem(last=False)
            self._free += len(evicted)
        self._embeddings[replace(tile, pixels=np.zeros(0))] = embeddings  # an equal key, without pixels


def _tiles_within(sequence: SequenceView, start: int, end: int) -> list[PlacedTile]:
    images = sequence.images
    return [images[index] for index in overlapping(images, start, end)]
