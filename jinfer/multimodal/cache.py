"""The tiles of recent images. An agent sends all of a conversation's images again with every turn."""

import collections
import hashlib
import threading
from collections.abc import Hashable

import numpy as np

from jinfer.multimodal.reading import InputImage
from jinfer.multimodal.tiles import Grid, ImageProcessor, ImageTile


class ImageCache:
    """It keeps the tiles of up to `capacity` tokens, and drops those unused for longest. Threads can share it."""

    def __init__(self, processor: ImageProcessor, capacity: int) -> None:
        self._processor = processor
        self._capacity = capacity
        self.placeholder = processor.placeholder
        self._tiles = collections.OrderedDict[Hashable, list[ImageTile]]()
        self._tokens = 0
        self._keeping = threading.Lock()
        self._decoding = threading.Lock()  # one at a time, so that memory holds one whole image at most

    def prompt_replacement(self, image: InputImage) -> list[str | Grid]:
        with image.blamed():
            return self._processor.prompt_replacement(*image.size)

    def tiles(self, image: InputImage, scope: Hashable = None) -> list[ImageTile]:
        """One for each grid of the outline. Only requests of the same `scope` share them."""
        digest = image.digest()
        key = digest, scope
        if tiles := self._recall(key):
            return tiles
        with self._decoding:
            if not (tiles := self._recall(key)):
                grids = [part for part in self.prompt_replacement(image) if isinstance(part, Grid)]
                tiles = [
                    _tile(*each, scope) for each in zip(grids, self._processor.preprocess(image.decode()), strict=True)
                ]
                if digest:
                    self._keep(key, tiles)
        return tiles

    def clear(self) -> None:
        with self._keeping:
            self._tiles.clear()
            self._tokens = 0

    def _recall(self, key: Hashable) -> list[ImageTile]:
        with self._keeping:
            if key in self._tiles:
                self._tiles.move_to_end(key)
            return self._tiles.get(key, [])

    def _keep(self, key: Hashable, tiles: list[ImageTile]) -> None:
        with self._keeping:
            self._tiles[key] = tiles
            self._tokens += sum(tile.grid.tokens for tile in tiles)
            while self._tokens > self._capacity:
                self._tokens -= sum(tile.grid.tokens for tile in self._tiles.popitem(last=False)[1])


def _tile(grid: Grid, pixels: np.ndarray, scope: Hashable) -> ImageTile:
    pixels = np.ascontiguousarray(pixels)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return ImageTile(digest.digest(), grid, pixels, scope)
