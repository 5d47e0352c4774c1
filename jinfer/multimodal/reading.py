"""Reads a user's image. Its size is known from its header, and it is decoded only when its pixels are needed."""

import contextlib
import hashlib
import io
import struct
from collections.abc import Callable, Iterator

import numpy as np
from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from jinfer.errors import RequestError
from jinfer.multimodal.sources import file_bytes, is_path

MAX_PIXELS = 80_000_000
MAX_SIDE = 100_000  # resizing takes memory by the length of a side too

# Not Image.open: that has a limit and a warning of its own, and reports a damaged header as an unknown format.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
# What sets an image upright, by its EXIF orientation. From 5 on, width and height change places.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class InputImage:
    """An image whose header has been checked.

    `source` is a PIL image, or what `file_bytes` takes. Errors begin with the path, or else with `name`.
    """

    def __init__(self, source: object, name: str, *, opens_files: bool) -> None:
        self.name = str(source)[:200] if opens_files and is_path(source) else name
        with self.named_in_errors():
            self.content = source if isinstance(source, Image.Image) else file_bytes(source, opens_files=opens_files)
            with _decoding():
                image = self._open()
                _check_size(*image.size)
                self._orientation = _orientation(image, self.content)
        self.size: tuple[int, int] = image.size[::-1] if self._orientation >= 5 else image.size  # width and height

    def digest(self) -> bytes | None:
        """Returns the hash of the file. A PIL image has none, since its owner may change it."""
        return hashlib.sha256(self.content).digest() if isinstance(self.content, bytes) else None

    def decode(self) -> Image.Image:
        """Returns the image upright, in RGB, and on white where it is transparent.

        An animation gives its first frame.
        """
        with self.named_in_errors(), _decoding():
            image = _to_rgb(self._open())
        return image.transpose(_TRANSPOSES[self._orientation]) if self._orientation in _TRANSPOSES else image

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise RequestError(f"{self.name}: {error}") from None

    def _open(self) -> Image.Image:
        if isinstance(self.content, Image.Image):
            return self.content
        for signature, reader in _READERS.items():
            if self.content.startswith(signature):
                return reader(io.BytesIO(self.content))
        raise RequestError(f"it is not a PNG, JPEG, WebP, GIF or BMP image: it begins with {self.content[:16]!r}")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # of a GIF's frame
        raise RequestError(f"it is larger than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's readers raise whatever their parsing runs into
        cause = " ".join(str(error)[:200].split()) or type(error).__name__
        raise RequestError(f"the image is damaged and cannot be decoded ({cause})") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(f"at {width:,} by {height:,}, it is larger than the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_SIDE:
        raise RequestError(f"at {width:,} by {height:,}, it has a side longer than the limit of {MAX_SIDE:,} pixels")
    if not width * height:
        raise RequestError("it has no pixels")


def _orientation(image: Image.Image, content: bytes | Image.Image) -> int:
    if isinstance(content, Image.Image):
        image.load()  # which turns a TIFF by itself
    elif image.format == "PNG":
        image.info.setdefault("exif", _png_exif(content))  # or Pillow would decode the pixels to look behind them
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged notes on a sound image
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TRANSPOSES else 1


def _png_exif(data: bytes) -> bytes:
    start = 8
    while start + 8 <= len(data) and data[start + 4 : start + 8] != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"eXIf":
            return data[start + 8 : start + 8 + length]
        start += length + 12
    return b""


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    image.load()
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:  # `convert` always copies
        image = image.convert(mode)
    if mode == "RGB":
        return image
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales a deep grey image to 8 bits, which Pillow would clip at 255.

    Only 16 bits have a known range. That of other modes is guessed from their values.
    """
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        ranges = [65535]
    elif image.mode == "F":
        ranges = [1, 255, 65535]
    else:
        ranges = [255, 65535]
    white = next((top for top in ranges if values.max() <= top), values.max())
    grey = np.rint(values.clip(0).astype(np.float32) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
