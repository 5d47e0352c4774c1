"""The unit that a vision encoder takes: a tile, which is a whole image or a part of one."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image


class Grid(NamedTuple):
    """The shape of a tile's tokens, which run row by row."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class ImageTile:
    digest: bytes  # of its content, so tiles that are equal are encoded once
    grid: Grid
    pixels: np.ndarray = field(compare=False, repr=False)  # uint8 [height, width, 3]
    # The API key and the salt. The time that a shared encoding saves would tell of another user's image.
    scope: Hashable = None


class PlacedTile(NamedTuple):
    """A tile whose embeddings take the place of a prompt's tokens from `start` on."""

    start: int
    tile: ImageTile

    @property
    def end(self) -> int:
        return self.start + self.tile.grid.tokens


class ImageProcessor(Protocol):
    """Resizes and tiles images for one kind of projector."""

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image, and that stands in a prompt for each of its rows."""

    def prompt_replacement(self, width: int, height: int) -> list[str | Grid]:
        """Returns what replaces the placeholder: text with special tokens, and each tile's grid."""

    def preprocess(self, image: Image.Image) -> list[np.ndarray]:
        """Returns the pixels of an RGB image's tiles, in the order of its prompt replacement."""
