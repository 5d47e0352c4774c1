"""Hashes every byte of a model's files in the background, and caches each file's hash for the next start."""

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
from jinfer.weights.file_watcher import FileSignature, FileWatcher, read_signature

FOLDER = "hashes-v1"
_CHUNK_BYTES = 4 << 20
_SETTLED_NS = 2 * 10**9  # file times are coarse, so a file that is any younger could change again and keep them


class ContentHash:
    """Hashes the files on a thread. `future` gives the hash, or an OSError if a file is unreadable or has changed."""

    def __init__(self, file_watcher: FileWatcher) -> None:
        self.future: Future[str] = Future()
        self._file_watcher = file_watcher
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="jinfer-hash", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                # All are opened at once, since another file may be renamed over one before its turn.
                signatures = self._file_watcher.signatures
                files = {stack.enter_context(path.open("rb")): signature for path, signature in signatures.items()}
                hashes = [self._hash_of(file, signature) for file, signature in files.items()]
        except OSError as error:
            self.future.set_exception(OSError(str(error)))
        else:
            self.future.set_result(hashlib.sha256(" ".join(hashes).encode()).hexdigest())

    def _hash_of(self, file: BinaryIO, signature: FileSignature) -> str:
        """Returns a file's SHA-256, from the cache if its size and times are still the same."""
        status = os.fstat(file.fileno())
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        cache_file = cache_folder() / FOLDER / f"{status.st_dev}-{status.st_ino}"
        state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        cached = _read_cached_hash(cache_file, state)
        digest = cached or self._read(file)
        if read_signature(file.fileno()) != signature:
            raise OSError(f"{file.name} has changed since it was loaded")
        if is_settled and not cached:
            _write_cached_hash(cache_file, state, digest)
        return digest

    def _read(self, file: BinaryIO) -> str:
        digest = hashlib.sha256()
        while chunk := file.read(_CHUNK_BYTES):
            if self._stopped.is_set():
                raise OSError("the model was closed before its files were hashed")
            digest.update(chunk)
        return digest.hexdigest()


def _read_cached_hash(cache_file: Path, state: str) -> str | None:
    try:
        match = re.fullmatch(f"{state} ([0-9a-f]{{64}})\n", cache_file.read_text(errors="replace"))
    except OSError:
        return None
    return match[1] if match else None


def _write_cached_hash(cache_file: Path, state: str, digest: str) -> None:
    """Caches a file's hash, if the cache folder is writable. Otherwise the file is merely hashed again."""
    temporary = cache_file.with_name(f".{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_text(f"{state} {digest}\n")
            temporary.replace(cache_file)
        finally:
            temporary.unlink(missing_ok=True)
