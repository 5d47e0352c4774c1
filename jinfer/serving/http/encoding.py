"""Encodes a large JSON value in pieces, since no other thread runs during one call of the encoder."""

import itertools
from collections.abc import Iterator

from jinfer.serving.protocols.fields import encode

_SHORT_LIST = 128  # such as a reply's choices, each of which may be large
_ITEMS_AT_ONCE = 128


def encode_in_pieces(value: object) -> bytes:
    """Gives the same bytes as `encode`, and writes an iterator as a list. Call it in a worker thread."""
    return b"".join(_pieces(value, depth=5))


def _pieces(value: object, depth: int) -> Iterator[bytes]:
    if isinstance(value, Iterator):
        yield from _items(value)
    elif not (depth and value and isinstance(value, dict | list)):
        yield encode(value)
    elif isinstance(value, dict):
        for index, (key, child) in enumerate(value.items()):
            yield b"," if index else b"{"
            yield encode({key: 0})[1:-2]  # the key and its colon
            yield from _pieces(child, depth - 1)
        yield b"}"
    elif len(value) <= _SHORT_LIST:
        for index, child in enumerate(value):
            yield b"," if index else b"["
            yield from _pieces(child, depth - 1)
        yield b"]"
    else:
        yield from _items(iter(value))


def _items(items: Iterator[object]) -> Iterator[bytes]:
    yield b"["
    separator = b""
    while chunk := list(itertools.islice(items, _ITEMS_AT_ONCE)):
        yield separator + encode(chunk)[1:-1]
        separator = b","
    yield b"]"
