"""Caches the tiles of recent images. An agent sends all of a conversation's images again with every turn."""

import collections
import hashlib
import threading
from collections.abc import Hashable

import numpy as np

from jinfer.multimodal.reading import InputImage
from jinfer.multimodal.tiles import Grid, ImageProcessor, ImageTile


class ImageCache:
    """An LRU cache of preprocessed images that holds up to `capacity` tokens. Threads can share it."""

    def __init__(self, processor: ImageProcessor, capacity: int) -> None:
        self._processor = processor
        self._capacity = capacity
        self.placeholder = processor.placeholder
        self._tiles = collections.OrderedDict[Hashable, list[ImageTile]]()
        self._tokens = 0
        self._lock = threading.Lock()
        self._decode_lock = threading.Lock()  # one at a time, so that memory holds one whole image at most

    def prompt_replacement(self, image: InputImage) -> list[str | Grid]:
        with image.named_in_errors():
            return self._processor.prompt_replacement(*image.size)

    def tiles(self, image: InputImage, scope: Hashable = None) -> list[ImageTile]:
        """Returns a tile for each grid of the prompt replacement. Only requests of the same `scope` share them."""
        digest = image.digest()
        key = digest, scope
        tiles = self._get(key)
        if tiles:
            return tiles
        with self._decode_lock:
            tiles = self._get(key)
            if tiles:  # another thread has decoded it meanwhile
                return tiles
            grids = [part for part in self.prompt_replacement(image) if isinstance(part, Grid)]
            arrays = self._processor.preprocess(image.decode())
            tiles = [_tile(grid, pixels, scope) for grid, pixels in zip(grids, arrays, strict=True)]
            if digest:
                self._put(key, tiles)
        return tiles

    def clear(self) -> None:
        with self._lock:
            self._tiles.clear()
            self._tokens = 0

    def _get(self, key: Hashable) -> list[ImageTile]:
        with self._lock:
            if key in self._tiles:
                self._tiles.move_to_end(key)
            return self._tiles.get(key, [])

    def _put(self, key: Hashable, tiles: list[ImageTile]) -> None:
        with self._lock:
            self._tiles[key] = tiles
            self._tokens += sum(tile.grid.tokens for tile in tiles)
            while self._tokens > self._capacity:
                _, evicted = self._tiles.popitem(last=False)
                self._tokens -= sum(tile.grid.tokens for tile in evicted)


def _tile(grid: Grid, pixels: np.ndarray, scope: Hashable) -> ImageTile:
    pixels = np.ascontiguousarray(pixels)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return ImageTile(digest.digest(), grid, pixels, scope)
