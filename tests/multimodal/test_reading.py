import base64
import contextlib
import io
import urllib.parse

import numpy as np
import pytest
from PIL import Image, ImageOps

from jinfer.errors import RequestError
from jinfer.multimodal.cache import ImageCache
from jinfer.multimodal.processors import QwenProcessor
from jinfer.multimodal.reading import InputImage
from jinfer.multimodal.sources import MAX_BYTES
from tests.multimodal.images import chunk, claiming, data_url, in_base64, noise, saved

PNG = saved(noise())
RED = (200, 30, 30)
GREY = (100, 100, 100)
WHITE = (255, 255, 255)
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP"


def read(source, opens_files=False):
    return InputImage(source, "image 1", opens_files=opens_files)


def flat(mode, colour):
    return Image.new(mode, (24, 16), colour)


def moving(format):
    return saved(flat("RGB", RED), format, save_all=True, append_images=[flat("RGB", GREY)], lossless=True)


KINDS = {
    **{format: (saved(flat("RGB", RED), format), RED) for format in FORMATS},
    **{f"moving {format}": (moving(format), RED) for format in ("GIF", "WEBP", "PNG", "MPO")},
    "progressive": (saved(flat("RGB", RED), "JPEG", progressive=True), RED),
    "one bit": (saved(flat("1", 1)), WHITE),
    "grey": (saved(flat("L", 100), "JPEG"), GREY),
    "palette": (saved(flat("RGB", RED).quantize()), RED),
    "CMYK": (saved(flat("CMYK", (55, 225, 225, 0)), "JPEG"), RED),
    "16 bits": (saved(flat("I;16", 100 * 257)), GREY),
    "16 dark bits": (saved(flat("I;16", 100)), (0, 0, 0)),
    "16 clear bits": (saved(flat("I;16", 300), transparency=300), WHITE),
    "clear": (saved(flat("RGBA", (*RED, 0))), WHITE),
    "half clear": (saved(flat("RGBA", (0, 0, 0, 155)), "WEBP", lossless=True), GREY),
    "clear grey": (saved(flat("LA", (0, 155))), GREY),
    "clear palette": (saved(flat("RGB", RED).quantize(), "GIF", transparency=0), WHITE),
    "clear colour": (saved(flat("RGB", RED), transparency=RED), WHITE),
    "damaged EXIF": (saved(flat("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
    "PIL": (flat("RGB", RED).convert("HSV"), RED),
    "PIL integers": (flat("I", 100 * 257), GREY),
    "PIL floats": (flat("F", 100 / 255), GREY),
}


@pytest.mark.parametrize(("source", "colour"), KINDS.values(), ids=KINDS)
def test_ordinary_images_keep_their_colour(source, colour):
    pixels = np.asarray(read(source).decode(), int)
    assert read(source).size == (24, 16) and pixels.shape == (16, 24, 3) and np.abs(pixels - colour).max() <= 5


@pytest.mark.parametrize("orientation", range(10))
def test_images_are_set_upright_as_pillow_does_it(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    files = [saved(noise(), format, exif=exif) for format in ("JPEG", "PNG", "WEBP")]
    files.append(PNG[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + PNG[-12:])  # after the pixels
    for data in files:
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == ((32, 64) if 5 <= orientation <= 8 else (64, 32))
        for image in (read(data), read(Image.open(io.BytesIO(data)))):
            assert image.size == expected.size and image.decode().tobytes() == expected.tobytes()


def test_base64_as_people_send_it():
    data = PNG + bytes(1 - len(PNG) % 3 + 3)  # which needs padding
    text = in_base64(data)
    forms = [text, text.rstrip("="), base64.urlsafe_b64encode(data).decode(), urllib.parse.quote(text, safe="")]
    forms += [base64.encodebytes(data).decode().replace("\n", "\r\n")]
    heads = "", "data:image/png;base64,", " DATA:image/jpg;charset=utf-8;base64, ", "data:;base64,", "data:image/png,"
    assert len(set(forms)) == 5
    assert {read(head + form, opens).content for head in heads for form in forms for opens in (False, True)} == {data}


def test_only_the_library_opens_a_path(tmp_path):
    path = tmp_path / "a b.png"
    path.write_bytes(PNG)
    assert read(path, True).content == read(str(path), True).content == PNG
    for source, opens, cause in [
        (str(path), False, "no path is opened"),
        (path, False, "must be a data: URL or base64"),
        (path.as_uri(), True, "is a URL, and jinfer fetches none"),
        (tmp_path / "b.png", True, "b.png: No such file"),
        (tmp_path, True, "Is a directory"),
    ]:
        with pytest.raises(RequestError, match=cause):
            read(source, opens)


REFUSED = {
    "is empty": "data:image/png;base64,",
    "not missing": None,
    "does not hold valid base64": data_url(PNG)[:200] + "é",
    "not a PNG, JPEG, WebP, GIF or BMP image: it begins with b'<svg": b"<svg></svg>",
    "is damaged": PNG[:20],
    "at 60,000 by 60,000, it is larger than the limit of 80,000,000 pixels": claiming(60000, 60000),
    "limit of 80,000,000 pixels": b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;",  # by its frame
    "a side longer than the limit of 100,000 pixels": claiming(100_001, 1),
    "has no pixels": Image.new("RGB", (0, 5)),
}


@pytest.mark.parametrize(("cause", "source"), REFUSED.items(), ids=REFUSED)
def test_the_header_is_enough_to_refuse(cause, source):
    with pytest.raises(RequestError, match=f"^image 1: .*{cause}"):
        read(source)


def test_the_limits_are_exact():
    assert read(claiming(10000, 8000)).size == (10000, 8000) and read(PNG.ljust(MAX_BYTES)).size == (64, 32)
    for source, cause in [(claiming(10000, 8001), "pixels"), (PNG.ljust(MAX_BYTES + 1), "64 MiB")]:
        with pytest.raises(RequestError, match=cause):
            read(source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_is_a_request_error_or_does_no_harm(format):
    data = saved(noise(), format)
    rng = np.random.RandomState(0)
    for length in (5, 30, len(data) // 2, len(data) - 40):
        with pytest.raises(RequestError, match="damaged"):
            read(data[:length]).decode()
    for place in rng.randint(0, 100, 40):
        with contextlib.suppress(RequestError):
            image = read(data[:place] + rng.bytes(1) + data[place + 1 :])
            assert image.decode().size == image.size


def test_an_image_cache_keeps_the_images_last_used(monkeypatch):
    decoded = []
    decode = InputImage.decode
    monkeypatch.setattr(InputImage, "decode", lambda self: decoded.append(files.index(self.content)) or decode(self))
    image_cache = ImageCache(QwenProcessor(32, 1, 64), capacity=4)
    files = [saved(noise(seed=seed)) for seed in range(3)]
    tiles = [image_cache.tiles(read(files[index])) for index in (0, 1, 0, 2, 0, 1)]
    assert decoded == [0, 1, 2, 1]
    assert tiles[0] == tiles[2] and tiles[1] == tiles[5] and len({each[0].digest for each in tiles}) == 3


def test_tiles_are_known_by_their_pixels():
    image_cache = ImageCache(QwenProcessor(32, 1, 64), capacity=100)
    image = noise()
    (first,) = image_cache.tiles(read(image))
    assert [first] == image_cache.tiles(read(saved(image, "BMP"))) and np.array_equal(first.pixels, image)
    image.putpixel((0, 0), RED)
    wide, tall = (image_cache.tiles(read(Image.new("RGB", size)))[0] for size in [(64, 32), (32, 64)])
    assert image_cache.tiles(read(image))[0].digest != first.digest and wide.digest != tall.digest
