"""Small files that describe what is stored: a line with a checksum, then JSON."""

import hashlib
import io
import json
import os
import stat
from pathlib import Path
from typing import Any

VERSION = 2
READABLE_VERSIONS = 1, 2
_MARK = b"jinfer-conversations "
_MOST_BYTES = 1 << 30


class DamageError(Exception):
    """What is stored is not what was written."""


class ForeignError(DamageError):
    """The file does not even begin as one of ours."""


def write_record(path: Path, fields: dict[str, Any]) -> None:
    body = json.dumps({"version": VERSION, **fields}, separators=(",", ":")).encode()
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(_first_line(body) + body)
    sync(path)


def read_record(path: Path) -> dict[str, Any]:
    """Of any version."""
    with open_plain(path) as file:
        if file.read(len(_MARK)) != _MARK:
            raise ForeignError(f"{path.name} was not written by jinfer")
        line, body = _MARK + file.readline(100), file.read(min(_MOST_BYTES, os.fstat(file.fileno()).st_size))
    if line != _first_line(body):
        raise DamageError(f"the checksum of {path.name} is wrong")
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or type(fields.get("version")) is not int:
        raise DamageError(f"{path.name} has no version")
    return fields


def list_of(kind: type, value: Any) -> list[Any]:
    if not isinstance(value, list) or not set(map(type, value)) <= {kind}:
        raise DamageError(f"a field is not a list of {kind.__name__}")
    return value


def open_plain(path: Path) -> io.BufferedReader:
    """Only a regular file: a link could lead out of the folder, and a pipe would never end."""
    if not stat.S_ISREG(path.lstat().st_mode):
        raise ForeignError(f"{path.name} is not a regular file")
    return os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's names, outlast a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _first_line(body: bytes) -> bytes:
    return _MARK + hashlib.sha256(body).hexdigest().encode() + b"\n"
