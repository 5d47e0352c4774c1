"""Images drawn in code. NumPy draws them, so that no pixel depends on a font or on Pillow's version."""

import numpy as np
from PIL import Image

_LETTERS = {
    "S": ".#### #.... #.... .###. ....# ....# ####.",
    "T": "##### ..#.. ..#.. ..#.. ..#.. ..#.. ..#..",
    "O": ".###. #...# #...# #...# #...# #...# .###.",
    "P": "####. #...# #...# ####. #.... #.... #....",
}


def discs(width, height, seed=0):
    """Random ones on a gradient."""
    rng = np.random.RandomState(seed)
    y, x = np.indices((height, width))
    pixels = (y * 127 // height)[..., None] * rng.randint(2, size=3) + (x * 127 // width)[..., None]
    for left, top, radius in rng.randint((width, height, max(width, height) // 6 + 1), size=(12, 3)):
        pixels[(x - left) ** 2 + (y - top) ** 2 < radius**2] = rng.randint(256, size=3)
    return Image.fromarray(pixels.astype(np.uint8))


def scenes():
    """By name: an image that a real model can describe, and a question about it."""
    y, x = np.indices((400, 400))
    disc = _paint("white", ("red", (x - 200) ** 2 + (y - 200) ** 2 < 120**2))
    y, x = np.indices((480, 480))
    board = _paint("white", ("black", (x // 60 + y // 60) % 2 == 1))
    y, x = np.indices((450, 600))
    house = _paint(
        "skyblue",
        ("green", y > 340),
        ("yellow", (x - 510) ** 2 + (y - 80) ** 2 < 45**2),
        ("wheat", (abs(x - 250) < 100) & (abs(y - 290) < 70)),
        ("darkred", (y <= 220) & (abs(x - 250) < y - 95)),
        ("saddlebrown", (abs(x - 250) < 22) & (abs(y - 320) < 40)),
    )
    word = np.hstack(
        [np.pad([[c == "#" for c in row] for row in _LETTERS[x].split()], [(0, 0), (0, 1)]) for x in "STOP"]
    )
    sign = _paint("white", ("black", np.pad(word, [(3, 3), (4, 3)]).repeat(24, 0).repeat(24, 1)))
    y, _ = np.indices((700, 300))
    flag = _paint("blue", ("yellow", y > 233), ("green", y > 466))
    return {
        "disc": (disc, "What shape is this, and what colour?"),
        "board": (board, "Describe this pattern."),
        "house": (house, "What is in this image?"),
        "sign": (sign, "Which word is written here?"),
        "flag": (flag, "Name the colours from top to bottom."),
    }


def _paint(ground, *layers):
    image = Image.new("RGB", layers[0][1].shape[::-1], ground)
    for colour, where in layers:
        image.paste(colour, mask=Image.fromarray(where))
    return image
