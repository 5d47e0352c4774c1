"""Reads and writes records, the metadata files of the disk cache: a line with a checksum, then JSON."""

import hashlib
import io
import json
import os
import stat
from pathlib import Path
from typing import Any

VERSION = 2
READABLE_VERSIONS = 1, 2
_MAGIC = b"jinfer-conversations "
_MAX_BYTES = 1 << 30


class CorruptionError(Exception):
    """What is stored is not what was written."""


class ForeignFileError(CorruptionError):
    """The file was not written by jinfer."""


def write_record(path: Path, fields: dict[str, Any]) -> None:
    body = json.dumps({"version": VERSION, **fields}, separators=(",", ":")).encode()
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(_first_line(body) + body)
    fsync(path)


def read_record(path: Path) -> dict[str, Any]:
    """Returns the fields of a record of any version, after checking its checksum."""
    with open_regular_file(path) as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ForeignFileError(f"{path.name} was not written by jinfer")
        line = _MAGIC + file.readline(100)
        body = file.read(min(_MAX_BYTES, os.fstat(file.fileno()).st_size))
    if line != _first_line(body):
        raise CorruptionError(f"the checksum of {path.name} is wrong")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise CorruptionError(f"{path.name} has no version")
    return fields


def list_of(kind: type, value: Any) -> list[Any]:
    """Returns a field's value, after checking that it is a list of this type."""
    if not isinstance(value, list) or not set(map(type, value)) <= {kind}:
        raise CorruptionError(f"a field is not a list of {kind.__name__}")
    return value


def open_regular_file(path: Path) -> io.BufferedReader:
    """Opens a file, if it is a regular one. A link could lead out of the directory, and a pipe would never end."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise ForeignFileError(f"{path.name} is not a regular file")
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def fsync(path: Path) -> None:
    """Makes a file's content, or a directory's names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _first_line(body: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(body).hexdigest().encode() + b"\n"
