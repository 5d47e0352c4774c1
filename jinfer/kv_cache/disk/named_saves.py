"""Named saves of slots. Each is a record of a conversation's tokens, which pins its entries against eviction."""

import contextlib
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from jinfer.errors import RequestError
from jinfer.kv_cache.disk.records import (
    READABLE_VERSIONS,
    VERSION,
    CorruptionError,
    ForeignFileError,
    fsync,
    list_of,
    read_record,
    write_record,
)
from jinfer.kv_cache.scopes import NO_OWNER, scoped

_MAX_NAME_BYTES = 255


def check_name(name: Any) -> None:
    """Raises unless `name` is a plain file name."""
    is_text = isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES
    if not is_text or name in (".", "..") or "/" in name or "\\" in name:
        raise RequestError(
            f"filename must be a file's name of up to {_MAX_NAME_BYTES} bytes, without a folder or control "
            f"characters, not {name!r:.80}"
        )


class NamedSaves:
    """The named saves in a directory. Only the owner that made a save can read or replace it."""

    def __init__(self, path: Path, fingerprint: str, content_hash: Future[str]) -> None:
        self.version_1_owner = NO_OWNER
        self._path = path
        self._fingerprint = fingerprint
        self._content_hash = content_hash
        self._pins: dict[tuple[int, ...], list[str]] = {}  # by the file's identity, so that each is read once

    def check_writable(self, name: str, owner: str) -> None:
        """Raises unless a save may take this name."""
        try:
            fields = read_record(self._path / name)
        except ForeignFileError:
            raise RequestError(f"{name!r} exists and is not a saved conversation; choose another filename") from None
        except (FileNotFoundError, CorruptionError):
            return
        if self._owner_of(fields) != owner:
            raise RequestError(f"{name!r} was saved with another API key; choose another filename")

    def write(self, name: str, owner: str, tokens: list[int], entries: list[str], temporary: Path) -> int:
        """Writes a save to `temporary`, renames it, and returns its size."""
        self.check_writable(name, owner)
        model = {"fingerprint": self._fingerprint, "content_hash": self._content_hash.result()}
        write_record(temporary, {**model, "owner": owner, "entries": entries, "tokens": tokens})
        size = temporary.stat().st_size
        temporary.replace(self._path / name)
        fsync(self._path)
        return size

    def read_tokens(self, name: str, owner: str) -> list[int]:
        """Returns the conversation's tokens, as cache keys."""
        try:
            fields = read_record(self._path / name)
            version = fields["version"]
            if version not in READABLE_VERSIONS:
                raise CorruptionError(f"its format has the version {version}, and this jinfer reads up to {VERSION}")
            if self._owner_of(fields) != owner:
                raise CorruptionError("it was saved with another API key")
            has_other_weights = version != 1 and fields.get("content_hash") != self._content_hash.result()
            if has_other_weights or fields.get("fingerprint") != self._fingerprint:
                raise CorruptionError("it was saved with another model or other options")
            tokens = list_of(int, fields.get("tokens"))
        except FileNotFoundError:
            raise RequestError(f"there is no saved conversation named {name!r}") from None
        except CorruptionError as error:
            raise RequestError(f"{name!r} cannot be restored: {error}") from None
        return scoped(tokens, owner) if version == 1 else tokens

    def pinned_entries(self) -> set[str]:
        """Returns the names of the entries that some save needs, whatever its model and version."""
        pins: dict[tuple[int, ...], list[str]] = {}
        for file in list(os.scandir(self._path)):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                status = file.stat(follow_symlinks=False)
                identity = status.st_ino, status.st_size, status.st_ctime_ns
                known = self._pins.get(identity)
                pins[identity] = _entries_of(Path(file)) if known is None else known
        self._pins = pins
        return {entry for entries in pins.values() for entry in entries}

    def _owner_of(self, fields: dict[str, Any]) -> Any:
        return self.version_1_owner if fields["version"] == 1 else fields.get("owner")


def _entries_of(path: Path) -> list[str]:
    try:
        return list_of(str, read_record(path).get("entries"))
    except CorruptionError:
        return []
