"""Limits the size of a request, over HTTP, over gRPC and in a batch."""

import re

MAX_BODY_BYTES = 16 << 20  # without images
MAX_TOTAL_BYTES = 256 << 20
SIZE_LIMIT = f"the limit of {MAX_BODY_BYTES >> 20} MiB, or {MAX_TOTAL_BYTES >> 20} MiB with its images"

# Finds the strings that can be attachments in JSON that has not been parsed: a data: URL, or the start of a PNG, JPEG,
# WebP, GIF or PDF file in base64. A match ends where the text stops being base64, so prose counts as text.
_HEAD = rb'data:[^,"]{0,256},|iVBORw0KGg|(?:\\?/|_)9j|UklGR|R0lGOD|JVBER'
_DIGITS = rb"(?:[A-Za-z0-9_+/=%-]{1,1024}+|\\[/nr]|\\u00(?:2[bBfF]|3[dD]))"
_KEY = rb'"(?:url|image_url|image|data|file_data)"\s*:\s*"'
IMAGE_STRING = re.compile(rb'%b(?=[^"]{256})((?:%b)%b*+)' % (_KEY, _HEAD, _DIGITS))

# A search holds the GIL, so each sees only a window of the body.
_WINDOW = 1 << 20
_OVERLAP = 1024  # more than a key and a head
_MORE_DIGITS = re.compile(_DIGITS + rb"{1,1024}+")


def is_too_large(data: bytes) -> bool:
    """Checks a JSON body against both limits. Text costs far more to parse than images, so its limit is lower."""
    if len(data) <= MAX_BODY_BYTES:
        return False
    if len(data) > MAX_TOTAL_BYTES:
        return True
    return len(data) - _image_bytes(data) > MAX_BODY_BYTES


def _image_bytes(data: bytes) -> int:
    total = 0
    position = 0
    while position < len(data):
        image = IMAGE_STRING.search(data, position, position + _WINDOW + _OVERLAP)
        if not image:
            position += _WINDOW
            continue
        position = image.end()
        while digits := _MORE_DIGITS.match(data, position):
            position = digits.end()
        total += position - image.start(1)
    return total
