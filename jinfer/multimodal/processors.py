"""The image processors, which resize an image and split it into tiles as each kind of projector expects."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from PIL import Image

from jinfer.multimodal.tiles import Grid


@dataclass(frozen=True)
class QwenProcessor:
    """Makes one tile, as near to the image's own size as the bounds on its tokens allow."""

    placeholder: ClassVar[str] = "<|image_pad|>"
    markers: ClassVar[tuple[str, ...]] = "<|vision_start|>", "<|vision_end|>"  # the template writes these

    unit: int  # the side of a token, in pixels
    min_tokens: int
    max_tokens: int

    def prompt_replacement(self, width: int, height: int) -> list[str | Grid]:
        return [self._grid(width, height)]

    def preprocess(self, image: Image.Image) -> list[np.ndarray]:
        rows, columns = self._grid(*image.size)
        return [np.asarray(image.resize((columns * self.unit, rows * self.unit), Image.Resampling.BICUBIC))]

    def _grid(self, width: int, height: int) -> Grid:
        unit = self.unit
        sides = (height, width)
        grid = Grid(*(round(side / unit) for side in sides))
        if grid.tokens < self.min_tokens:
            growth = math.sqrt(self.min_tokens * unit**2 / (height * width))
            grid = Grid(*(math.ceil(side * growth / unit) for side in sides))
        if grid.tokens > self.max_tokens:
            excess = math.sqrt(height * width / (self.max_tokens * unit**2))
            # A strip keeps one token across, and so its length must give way.
            grid = Grid(*(min(max(1, math.floor(side / excess / unit)), self.max_tokens) for side in sides))
        return grid


@dataclass(frozen=True)
class SmolVLMProcessor:
    """Splits the resized image into square tiles, and adds one more that shows all of it.

    The bounds on an image's tokens choose how many tiles its longer side gets.
    """

    placeholder: ClassVar[str] = "<image>"
    markers: ClassVar[tuple[str, ...]] = ("<fake_token_around_image>",)
    max_tiles_per_side: ClassVar[int] = 6  # the models know names for so many rows and columns

    side: int  # of a tile, in pixels
    grid: Grid  # of a tile
    edge: int  # the pixels of an image's longer side, unless the bounds say otherwise
    min_tokens: int
    max_tokens: int

    def prompt_replacement(self, width: int, height: int) -> list[str | Grid]:
        (around,) = self.markers
        tiles = self._tiles(self._scaled(width, height))
        parts: list[str | Grid] = []
        separator = ""
        if tiles.tokens > 1:
            for row, column in np.ndindex(tiles):
                parts += [f"{separator}{around}<row_{row + 1}_col_{column + 1}>", self.grid]
                separator = "\n" if column + 1 == tiles.columns else ""
            separator += "\n"
        return [*parts, f"{separator}{around}<global-img>", self.grid, around]

    def preprocess(self, image: Image.Image) -> list[np.ndarray]:
        size = self._scaled(*image.size)
        side = self.side
        lanczos = Image.Resampling.LANCZOS
        rows, columns = self._tiles(size)
        stretched = image.resize(size, lanczos).resize((columns * side, rows * side), lanczos)
        corners = itertools.product(range(0, rows * side, side), range(0, columns * side, side))
        tiles = [stretched.crop((x, y, x + side, y + side)) for y, x in corners] if rows * columns > 1 else []
        return [np.asarray(tile) for tile in (*tiles, stretched.resize((side, side), lanczos))]

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        def size(edge: int) -> tuple[int, int]:
            shorter = int(edge / (width / height) if width >= height else edge * (width / height))
            shorter = max(1, shorter + shorter % 2)
            return (edge, shorter) if width >= height else (shorter, edge)

        def tokens(edge: int) -> int:
            tiles = self._tiles(size(edge)).tokens
            if tiles > 1:
                tiles += 1  # for the whole image
            return tiles * self.grid.tokens

        edge = self.edge
        while tokens(edge) < self.min_tokens and edge < self.max_tiles_per_side * self.side:
            edge = (edge // self.side + 1) * self.side
        while tokens(edge) > self.max_tokens and edge > self.side:
            edge = (edge - 1) // self.side * self.side
        return size(edge)

    def _tiles(self, size: tuple[int, int]) -> Grid:
        width, height = size
        return Grid(rows=math.ceil(height / self.side), columns=math.ceil(width / self.side))
