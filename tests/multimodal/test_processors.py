"""Sizes against the processors of transformers, and the bounds on an image's tokens."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jinfer.multimodal.processors import QwenProcessor, SmolVLMProcessor
from jinfer.multimodal.tiles import Grid

SIZES = np.load(Path(__file__).parents[1] / "expected/tiny_images.npz")["sizes"].tolist()
TILE = Grid(8, 8)


def smolvlm(least=1, most=65536):
    return SmolVLMProcessor(512, TILE, 2048, least, most)


def grids(processor, width, height):
    return [part for part in processor.prompt_replacement(width, height) if isinstance(part, Grid)]


def test_sizes_are_those_of_transformers():
    for width, height, *found, rows, columns in SIZES:
        assert QwenProcessor(32, 8, 4096).prompt_replacement(width, height) == [Grid(*found)]
        assert len(grids(smolvlm(), width, height)) == rows * columns + 1
        assert smolvlm().prompt_replacement(width, height)[-5].endswith(f"<row_{rows}_col_{columns}>")


@settings(deadline=None, database=None, max_examples=200)
@given(st.integers(1, 100_000), st.integers(1, 100_000), st.integers(1, 5000), st.integers(0, 100))
def test_no_image_exceeds_the_upper_bound(width, height, least, more):
    (grid,) = QwenProcessor(32, least, least + more).prompt_replacement(width, height)
    assert min(grid) >= 1 and grid.tokens <= least + more
    assert 1 <= len(grids(smolvlm(least, least + 64), width, height)) <= min(37, least // 64 + 1)


@pytest.mark.parametrize(
    ("least", "most", "square", "wide"),
    [(1, 64, 1, 1), (1, 192, 1, 3), (1, 320, 5, 5), (1, 1087, 10, 5), (700, 9999, 17, 11), (9999, 9999, 37, 13)],
)
def test_the_bounds_choose_the_tiles(least, most, square, wide):
    assert [len(grids(smolvlm(least, most), 800, height)) for height in (800, 200)] == [square, wide]


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000), (333, 77)])
def test_pixels_fill_the_grids_of_the_prompt_replacement(size):
    for processor in (
        QwenProcessor(32, 8, 40),
        SmolVLMProcessor(64, Grid(2, 2), 160, 1, 100),
        SmolVLMProcessor(64, Grid(2, 2), 160, 1, 4),
    ):
        tiles = processor.preprocess(Image.new("RGB", size, (9, 99, 199)))
        assert [tile.shape for tile in tiles] == [(32 * r, 32 * c, 3) for r, c in grids(processor, *size)]
        assert all(tile.dtype == np.uint8 and (tile == (9, 99, 199)).all() for tile in tiles)
