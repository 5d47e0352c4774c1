"""Tells whether a model's files are still those whose headers were read."""

from collections.abc import Iterable
from pathlib import Path

from jinfer.errors import ModelError
from jinfer.weights.header import Header


class Stamps:
    def __init__(self, headers: Iterable[Header]) -> None:
        paths = dict.fromkeys(tensor.path for header in headers for tensor in header.tensors.values())
        self.files = {path: _stamp(path) for path in paths}

    def check(self) -> None:
        for path, stamp in self.files.items():
            if _stamp(path) != stamp:
                raise ModelError(f"{path}: the file has changed since it was loaded; put it back, or restart jinfer")


def _stamp(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    return status.st_ino, status.st_size, status.st_mtime_ns
