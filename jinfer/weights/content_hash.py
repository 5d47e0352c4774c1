"""Hashes every byte of a model's files in the background, and remembers each file's hash for the next start."""

import contextlib
import hashlib
import os
import re
import secrets
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import BinaryIO

from jinfer.options.model import cache_folder
from jinfer.weights.stamps import Stamp, Stamps, stamp_of

FOLDER = "hashes-v1"
_PIECE_BYTES = 4 << 20
_SETTLED_NS = 2 * 10**9  # file times are coarse, so a file that is any younger could change again and keep them


class ContentHash:
    """`future` gives the hash, or an OSError if a file cannot be read or is no longer the one that was stamped."""

    def __init__(self, stamps: Stamps) -> None:
        self.future: Future[str] = Future()
        self._stamps = stamps
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="jinfer-hash", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                # All are opened at once, since another file may be renamed over one before its turn.
                files = {stack.enter_context(path.open("rb")): stamp for path, stamp in self._stamps.files.items()}
                hashes = [self._hash_of(file, stamp) for file, stamp in files.items()]
        except OSError as error:
            self.future.set_exception(OSError(str(error)))
        else:
            self.future.set_result(hashlib.sha256(" ".join(hashes).encode()).hexdigest())

    def _hash_of(self, file: BinaryIO, stamp: Stamp) -> str:
        status = os.fstat(file.fileno())
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        note = cache_folder() / FOLDER / f"{status.st_dev}-{status.st_ino}"
        state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        remembered = _recall(note, state)
        digest = remembered or self._read(file)
        if stamp_of(file.fileno()) != stamp:
            raise OSError(f"{file.name} has changed since it was loaded")
        if is_settled and not remembered:
            _remember(note, state, digest)
        return digest

    def _read(self, file: BinaryIO) -> str:
        digest = hashlib.sha256()
        while piece := file.read(_PIECE_BYTES):
            if self._stopped.is_set():
                raise OSError("the model was closed before its files were hashed")
            digest.update(piece)
        return digest.hexdigest()


def _recall(note: Path, state: str) -> str | None:
    try:
        match = re.fullmatch(f"{state} ([0-9a-f]{{64}})\n", note.read_text(errors="replace"))
    except OSError:
        return None
    return match[1] if match else None


def _remember(note: Path, state: str, digest: str) -> None:
    """Writes the note, if the cache folder takes it. Without one the file is merely hashed again."""
    temporary = note.with_name(f".{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_text(f"{state} {digest}\n")
            temporary.replace(note)
        finally:
            temporary.unlink(missing_ok=True)
