"""The views of recent images. An agent sends all of a conversation's images again with every turn."""

import collections
import hashlib
import threading
from collections.abc import Hashable

import numpy as np

from jinfer.multimodal.reading import InputImage
from jinfer.multimodal.tiles import Grid, ImageProcessor, ImageTile


class ImageCache:
    """It keeps the views of up to `capacity` tokens, and drops those unused for longest. Threads can share it."""

    def __init__(self, cutter: ImageProcessor, capacity: int) -> None:
        self._cutter, self._capacity, self.placeholder = cutter, capacity, cutter.placeholder
        self._views = collections.OrderedDict[Hashable, list[ImageTile]]()
        self._tokens = 0
        self._keeping = threading.Lock()
        self._decoding = threading.Lock()  # one at a time, so that memory holds one whole image at most

    def outline(self, image: InputImage) -> list[str | Grid]:
        with image.blamed():
            return self._cutter.outline(*image.size)

    def views(self, image: InputImage, scope: Hashable = None) -> list[ImageTile]:
        """One for each grid of the outline. Only requests of the same `scope` share them."""
        digest = image.digest()
        key = digest, scope
        if views := self._recall(key):
            return views
        with self._decoding:
            if not (views := self._recall(key)):
                grids = [part for part in self.outline(image) if isinstance(part, Grid)]
                views = [_view(*each, scope) for each in zip(grids, self._cutter.cut(image.decode()), strict=True)]
                if digest:
                    self._keep(key, views)
        return views

    def clear(self) -> None:
        with self._keeping:
            self._views.clear()
            self._tokens = 0

    def _recall(self, key: Hashable) -> list[ImageTile]:
        with self._keeping:
            if key in self._views:
                self._views.move_to_end(key)
            return self._views.get(key, [])

    def _keep(self, key: Hashable, views: list[ImageTile]) -> None:
        with self._keeping:
            self._views[key] = views
            self._tokens += sum(view.grid.tokens for view in views)
            while self._tokens > self._capacity:
                self._tokens -= sum(view.grid.tokens for view in self._views.popitem(last=False)[1])


def _view(grid: Grid, pixels: np.ndarray, scope: Hashable) -> ImageTile:
    pixels = np.ascontiguousarray(pixels)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return ImageTile(digest.digest(), grid, pixels, scope)
