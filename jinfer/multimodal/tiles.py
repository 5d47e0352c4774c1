"""What an encoder takes in one go: a whole image, or one of its tiles."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image


class Grid(NamedTuple):
    """A tile's tokens, which run row by row."""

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
    scope: Hashable = (
        None  # the API key and the salt; the time saved by a shared encoding would tell of another's image
    )


class PlacedTile(NamedTuple):
    """A tile's rows take the place of a prompt's tokens from `start` on."""

    start: int
    tile: ImageTile

    @property
    def end(self) -> int:
        return self.start + self.tile.grid.tokens


class ImageProcessor(Protocol):
    """A projector's way with images."""

    @property
    def placeholder(self) -> str:
        """The token that a chat template writes for an image, and that stands in a prompt for each of its rows."""

    def prompt_replacement(self, width: int, height: int) -> list[str | Grid]:
        """What replaces the template's placeholder: text with special tokens, and the grids of the tiles."""

    def preprocess(self, image: Image.Image) -> list[np.ndarray]:
        """The pixels of an RGB image's tiles, in the order of its outline."""
