"""Computes M-RoPE positions: a tile's tokens share one time, and spread over rows and columns."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from jinfer.multimodal.tiles import PlacedTile


class MropePositions:
    """Gives the offset of each token's M-RoPE coordinates from its position in the sequence.

    The text after a tile goes on from the tile's longer side.
    """

    def __init__(self, images: Sequence[PlacedTile] = ()) -> None:
        self._images = images
        steps = (max(placed.tile.grid) - placed.tile.grid.tokens for placed in images)
        self._shifts = [0, *itertools.accumulate(steps)]  # of the text before each tile, and after the last

    @property
    def shift(self) -> int:
        """The offset of every token after the last image."""
        return self._shifts[-1]

    def offsets(self, start: int, end: int) -> np.ndarray | int:
        """Returns int32 [end - start, 3] for the tokens at these positions, or one number for all."""
        indices = overlapping(self._images, start, end)
        if not indices:
            return self._shifts[indices.start]
        offsets = np.full((end - start, 3), self._shifts[indices.start], np.int32)
        for index in indices:
            first, tile = self._images[index]
            own = np.arange(max(start, first), min(end, first + tile.grid.tokens)) - first
            cells = np.stack([np.zeros_like(own), *np.divmod(own, tile.grid.columns)], axis=1)
            offsets[own + first - start] = self._shifts[index] + cells - own[:, None]
            offsets[first + tile.grid.tokens - start :] = self._shifts[index + 1]
        return offsets


def overlapping(images: Sequence[PlacedTile], start: int, end: int) -> range:
    """Returns the indices of the tiles that have a token at these positions."""
    first = bisect.bisect_right(images, start, key=lambda placed: placed.end)
    return range(first, bisect.bisect_left(images, end, first, key=lambda placed: placed.start))
