"""Turns what a user gives as an image into the bytes of its file. Nothing is ever fetched."""

import binascii
import os
import re
from pathlib import Path

from jinfer.errors import RequestError

MAX_BYTES = 64 << 20

_DATA_URL = re.compile(r"\s*data:[^,]{0,256},", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*(?:[a-z][a-z0-9+.-]{1,30}://|file:|blob:)", re.IGNORECASE)
_SIGNATURES = "iVBORw0KGg", "/9j/", "UklGR", "R0lGOD"  # of PNG, JPEG, WebP and GIF in base64
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"", b"%0D": b""}
_STANDARD = bytes.maketrans(b"-_", b"+/")


def file_bytes(source: object, *, opens_files: bool) -> bytes:
    """Returns the bytes of an image's file.

    Text is a data: URL or bare base64. It may also be a path, but only for a caller that `opens_files`.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        data = bytes(source)
    elif isinstance(source, str):
        data = _from_text(source, opens_files)
    elif isinstance(source, os.PathLike) and opens_files:
        data = _read(os.fsdecode(source))
    else:
        wanted = "a path, bytes, a PIL image or a data: URL" if opens_files else "a data: URL or base64"
        raise RequestError(f"it must be {wanted}, not {'missing' if source is None else type(source).__name__}")
    if len(data) > MAX_BYTES:
        raise RequestError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    if not data:
        raise RequestError("it is empty")
    return data


def is_path(source: object) -> bool:
    if not isinstance(source, str):
        return isinstance(source, os.PathLike)
    return bool(source) and not (_DATA_URL.match(source) or _OTHER_URL.match(source) or source.startswith(_SIGNATURES))


def _from_text(text: str, opens_files: bool) -> bytes:
    if opens_files and is_path(text):
        return _read(text)
    if _OTHER_URL.match(text):
        raise RequestError(f"{text[:80]!r} is a URL, and jinfer fetches none; send the image itself, as a data: URL")
    head = _DATA_URL.match(text)  # its media type is often wrong, and the bytes tell the format anyway
    try:
        return _from_base64(text[head.end() if head else 0 :].encode())
    except ValueError:
        if head:
            raise RequestError("its data: URL does not hold valid base64") from None
        raise RequestError(f"{text[:80]!r} is not a data: URL or valid base64, and no path is opened") from None


def _from_base64(text: bytes) -> bytes:
    """Decodes base64 in either alphabet, with or without line breaks, URL escapes and padding."""
    if b"%" in text:
        for escape, character in _ESCAPES.items():
            text = text.replace(escape, character).replace(escape.lower(), character)
    digits = text.translate(_STANDARD, b" \t\r\n").rstrip(b"=")
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)


def _read(path: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL in the name, and an unknown ~user
        raise RequestError(getattr(error, "strerror", None) or str(error)) from None
