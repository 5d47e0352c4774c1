"""Encodes the frames that hosts exchange: a length, a JSON header of that length, and the bytes of its arrays."""

import json
import math
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_HEADER_BYTES = 1 << 20
MAX_ARRAY_BYTES = 1 << 30  # For all arrays of a frame together.

_LENGTH = struct.Struct("<I")
_DTYPES = {name: np.dtype(name) for name in ("bool", "uint8", "int32", "uint32", "int64", "float16", "float32")}


class Frame(NamedTuple):
    """One message between two hosts. The body is any value that JSON can hold."""

    kind: str
    body: Any = None
    arrays: Sequence[np.ndarray] = ()


def encode(frame: Frame) -> bytes:
    specs = [(array.dtype.name, array.shape) for array in frame.arrays]
    header = json.dumps([frame.kind, frame.body, specs], separators=(",", ":")).encode()
    _check_size(len(header), MAX_HEADER_BYTES)
    _check_size(sum(array.nbytes for array in frame.arrays), MAX_ARRAY_BYTES)
    return b"".join([_LENGTH.pack(len(header)), header, *(array.tobytes() for array in frame.arrays)])


def read(connection: socket.socket, max_array_bytes: int = MAX_ARRAY_BYTES) -> Frame:
    """Reads one frame. Raises EOFError or OSError if the connection ends, and ValueError for a malformed frame."""
    (length,) = _LENGTH.unpack(_read_exactly(connection, _LENGTH.size))
    _check_size(length, MAX_HEADER_BYTES)
    try:
        kind, body, specs = json.loads(bytes(_read_exactly(connection, length)))
        sizes = [_DTYPES[dtype].itemsize * math.prod(abs(int(size)) for size in shape) for dtype, shape in specs]
        _check_size(sum(sizes), max_array_bytes)
        arrays = [
            np.frombuffer(_read_exactly(connection, size), dtype).reshape(shape)
            for size, (dtype, shape) in zip(sizes, specs, strict=True)
        ]
    except (TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"a message is malformed: {error!r}") from None
    return Frame(kind, body, arrays)


def _read_exactly(connection: socket.socket, size: int) -> memoryview:
    data = np.empty(size, np.uint8).data
    filled = 0
    while filled < size:
        received = connection.recv_into(data[filled:])
        if not received:
            raise EOFError
        filled += received
    return data


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"a message between hosts has {size:,} bytes, and the limit is {limit:,}")
