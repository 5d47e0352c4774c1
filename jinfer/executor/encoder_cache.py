"""Encodes images between steps, just ahead of the prefills that need them, and keeps the latest results."""

import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace

import numpy as np

from jinfer.engine.sequence import Sequence
from jinfer.multimodal.mrope import overlapping
from jinfer.multimodal.tiles import ImageTile, PlacedTile

Encoding = Generator[None, None, np.ndarray]  # yields between small pieces of work, and returns rows [tokens, D]


class EncoderCache:
    """It keeps up to `capacity` rows, which must be enough for one step of every running sequence."""

    def __init__(self, encode: Callable[[ImageTile], Encoding], step_tokens: int, capacity: int) -> None:
        self._encode, self._step_tokens, self._room = encode, step_tokens, capacity
        self._rows: OrderedDict[ImageTile, np.ndarray] = OrderedDict()  # the least recently needed first
        self._begun: dict[ImageTile, Encoding] = {}  # at most one

    def lacking(self, sequences: Iterable[Sequence]) -> ImageTile | None:
        """The view to encode next. A sequence is blocked until it has all those of its next step."""
        lacking: list[ImageTile] = []
        for sequence in sequences:
            start = sequence.computed
            views = [placed.view for placed in _within(sequence, start, start + self._step_tokens)]
            for view in filter(self._rows.__contains__, views):
                self._rows.move_to_end(view)
            lacking += (own := [view for view in views if view not in self._rows])
            sequence.is_blocked = bool(own)
        return next((view for view in lacking if view in self._begun), lacking[0] if lacking else None)

    def work(self, sequences: list[Sequence], seconds: float) -> None:
        """For about so long, or until nothing is lacking."""
        deadline = time.perf_counter() + seconds
        while (view := self.lacking(sequences)) and time.perf_counter() < deadline:
            if view not in self._begun:
                self._begun = {view: self._encode(view)}
            try:
                next(self._begun[view])
            except StopIteration as end:
                self._begun.clear()
                self._keep(view, end.value)

    def rows(self, sequence: Sequence, start: int, end: int) -> list[tuple[int, np.ndarray]]:
        """What takes the place of embeddings between these positions, each with its distance from `start`."""
        return [
            (max(0, first - start), self._rows[view][max(0, start - first) : end - first])
            for first, view in _within(sequence, start, end)
        ]

    def _keep(self, view: ImageTile, rows: np.ndarray) -> None:
        self._room -= len(rows)
        while self._room < 0:
            self._room += len(self._rows.popitem(last=False)[1])
        self._rows[replace(view, pixels=np.zeros(0))] = rows  # an equal view, without the pixels


def _within(sequence: Sequence, start: int, end: int) -> list[PlacedTile]:
    images = sequence.request.images
    return [images[index] for index in overlapping(images, start, end)]
