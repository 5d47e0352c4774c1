"""Messages between hosts: a length, so many bytes of JSON, and the bytes of the arrays that the JSON describes."""

import json
import math
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_TEXT_BYTES = 1 << 20
MAX_ARRAY_BYTES = 1 << 30  # of one message's arrays together

_LENGTH = struct.Struct("<I")
_TYPES = {name: np.dtype(name) for name in ("bool", "uint8", "int32", "uint32", "int64", "float16", "float32")}


class Frame(NamedTuple):
    kind: str
    body: Any = None
    arrays: Sequence[np.ndarray] = ()


def encode(message: Frame) -> bytes:
    forms = [(array.dtype.name, array.shape) for array in message.arrays]
    text = json.dumps([message.kind, message.body, forms], separators=(",", ":")).encode()
    _check(len(text), MAX_TEXT_BYTES)
    _check(sum(array.nbytes for array in message.arrays), MAX_ARRAY_BYTES)
    return b"".join([_LENGTH.pack(len(text)), text, *(array.tobytes() for array in message.arrays)])


def read(connection: socket.socket, most_array_bytes: int = MAX_ARRAY_BYTES) -> Frame:
    """Raises EOFError, OSError, or ValueError for what is no message."""
    (length,) = _LENGTH.unpack(_bytes(connection, _LENGTH.size))
    _check(length, MAX_TEXT_BYTES)
    try:
        kind, body, forms = json.loads(bytes(_bytes(connection, length)))
        sizes = [_TYPES[name].itemsize * math.prod(abs(int(size)) for size in shape) for name, shape in forms]
        _check(sum(sizes), most_array_bytes)
        arrays = [
            np.frombuffer(_bytes(connection, size), name).reshape(shape)
            for size, (name, shape) in zip(sizes, forms, strict=True)
        ]
    except (TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"a message is malformed: {error!r}") from None
    return Frame(kind, body, arrays)


def _bytes(connection: socket.socket, count: int) -> memoryview:
    data, done = np.empty(count, np.uint8).data, 0
    while done < count:
        if not (more := connection.recv_into(data[done:])):
            raise EOFError
        done += more
    return data


def _check(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"a message between hosts has {size:,} bytes, and the limit is {limit:,}")
