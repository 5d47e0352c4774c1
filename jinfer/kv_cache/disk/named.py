"""The saves that users name. Each is a small file with a conversation's tokens, which keeps its entries alive."""

import contextlib
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from jinfer.errors import RequestError
from jinfer.kv_cache.disk.records import (
    READABLE_VERSIONS,
    VERSION,
    DamageError,
    ForeignError,
    list_of,
    read_record,
    sync,
    write_record,
)
from jinfer.kv_cache.scopes import NO_OWNER, scoped

_MOST_NAME_BYTES = 255


def check_name(name: Any) -> None:
    is_text = isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _MOST_NAME_BYTES
    if not is_text or name in (".", "..") or "/" in name or "\\" in name:
        raise RequestError(
            f"filename must be a file's name of up to {_MOST_NAME_BYTES} bytes, without a folder or control "
            f"characters, not {name!r:.80}"
        )


class NamedSaves:
    """A save belongs to the owner that made it, and one of version 1 to the `heir`. No other reads or replaces it."""

    def __init__(self, path: Path, fingerprint: str, content_hash: Future[str]) -> None:
        self.heir = NO_OWNER
        self._path = path
        self._fingerprint = fingerprint
        self._content_hash = content_hash
        self._pins: dict[tuple[int, ...], list[str]] = {}  # by the file's identity, so that each is read once

    def check_free(self, name: str, owner: str) -> None:
        """Raises unless a save may take this name."""
        try:
            fields = read_record(self._path / name)
        except ForeignError:
            raise RequestError(f"{name!r} exists and is not a saved conversation; choose another filename") from None
        except (FileNotFoundError, DamageError):
            return
        if self._owner_of(fields) != owner:
            raise RequestError(f"{name!r} was saved with another API key; choose another filename")

    def write(self, name: str, owner: str, tokens: list[int], entries: list[str], by_way_of: Path) -> int:
        """Gives the file's size."""
        self.check_free(name, owner)
        model = {"fingerprint": self._fingerprint, "content_hash": self._content_hash.result()}
        write_record(by_way_of, {**model, "owner": owner, "entries": entries, "tokens": tokens})
        size = by_way_of.stat().st_size
        by_way_of.replace(self._path / name)
        sync(self._path)
        return size

    def tokens(self, name: str, owner: str) -> list[int]:
        """Gives the conversation's tokens, as the cache knows them."""
        try:
            fields = read_record(self._path / name)
            version = fields["version"]
            if version not in READABLE_VERSIONS:
                raise DamageError(f"its format has the version {version}, and this jinfer reads up to {VERSION}")
            if self._owner_of(fields) != owner:
                raise DamageError("it was saved with another API key")
            has_other_weights = version != 1 and fields.get("content_hash") != self._content_hash.result()
            if has_other_weights or fields.get("fingerprint") != self._fingerprint:
                raise DamageError("it was saved with another model or other options")
            tokens = list_of(int, fields.get("tokens"))
        except FileNotFoundError:
            raise RequestError(f"there is no saved conversation named {name!r}") from None
        except DamageError as error:
            raise RequestError(f"{name!r} cannot be restored: {error}") from None
        return scoped(tokens, owner) if version == 1 else tokens

    def pinned(self) -> set[str]:
        """The entries that some save needs, whatever its model and version."""
        pins: dict[tuple[int, ...], list[str]] = {}
        for file in list(os.scandir(self._path)):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = file.stat(follow_symlinks=False)
                identity = status.st_ino, status.st_size, status.st_ctime_ns
                pins[identity] = self._pins[identity] if identity in self._pins else _entries_of(Path(file))
        self._pins = pins
        return {entry for entries in pins.values() for entry in entries}

    def _owner_of(self, fields: dict[str, Any]) -> Any:
        return self.heir if fields["version"] == 1 else fields.get("owner")


def _entries_of(path: Path) -> list[str]:
    try:
        return list_of(str, read_record(path).get("entries"))
    except DamageError:
        return []
