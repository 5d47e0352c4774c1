"""Reads users' text files."""

from pathlib import Path

from jinfer.errors import RequestError


def read_text(path: str) -> str:
    """Reads a file of UTF-8, with any line ends and with or without a byte-order mark."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"{path}: not UTF-8 text (at byte {error.start:,}); save it as UTF-8") from None
