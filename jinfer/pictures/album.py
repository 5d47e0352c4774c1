"""The views of recent pictures. An agent sends all of a conversation's pictures again with every turn."""

import collections
import hashlib
import threading

import numpy as np

from jinfer.pictures.reading import Picture
from jinfer.pictures.views import Cutter, Grid, View


class Album:
    """It keeps the views of up to `capacity` tokens, and drops those unused for longest. Threads can share it."""

    def __init__(self, cutter: Cutter, capacity: int) -> None:
        self._cutter, self._capacity, self.placeholder = cutter, capacity, cutter.placeholder
        self._views = collections.OrderedDict[bytes | None, list[View]]()
        self._tokens = 0
        self._keeping = threading.Lock()
        self._decoding = threading.Lock()  # one at a time, so that memory holds one whole picture at most

    def outline(self, picture: Picture) -> list[str | Grid]:
        with picture.blamed():
            return self._cutter.outline(*picture.size)

    def views(self, picture: Picture) -> list[View]:
        """One for each grid of the outline."""
        digest = picture.digest()
        if views := self._recall(digest):
            return views
        with self._decoding:
            if not (views := self._recall(digest)):
                grids = [part for part in self.outline(picture) if isinstance(part, Grid)]
                views = [_view(*each) for each in zip(grids, self._cutter.cut(picture.decode()), strict=True)]
                if digest:
                    self._keep(digest, views)
        return views

    def clear(self) -> None:
        with self._keeping:
            self._views.clear()
            self._tokens = 0

    def _recall(self, digest: bytes | None) -> list[View]:
        with self._keeping:
            if digest in self._views:
                self._views.move_to_end(digest)
            return self._views.get(digest, [])

    def _keep(self, digest: bytes, views: list[View]) -> None:
        with self._keeping:
            self._views[digest] = views
            self._tokens += sum(view.grid.tokens for view in views)
            while self._tokens > self._capacity:
                self._tokens -= sum(view.grid.tokens for view in self._views.popitem(last=False)[1])


def _view(grid: Grid, pixels: np.ndarray) -> View:
    pixels = np.ascontiguousarray(pixels)
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return View(digest.digest(), grid, pixels)
