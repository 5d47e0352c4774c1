"""Writes files so that a failure is one line and leaves nothing half-written."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jinfer.errors import ModelError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a failure of the file system as one to write `path`."""
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden file to fill, which becomes `path` only if all goes well."""
    temporary = path.parent / f".{uuid.uuid4().hex}.tmp"
    with writing(path):
        if not path.parent.is_dir():
            raise ModelError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise ModelError(f"cannot write {path}: it is {kind}")
        try:
            temporary.touch()
            yield temporary
            publish(temporary, path)
        finally:
            with suppress(OSError):
                temporary.unlink()


def publish(finished: Path, path: Path) -> None:
    """Renames a finished file to `path`."""
    # Without the sync, a power cut can leave the new name on a file that lacks its data.
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(path)


@contextmanager
def locked(path: Path, purpose: str) -> Iterator[None]:
    """Holds a lock against other processes. It is the kernel's, so it ends with a process that is killed."""
    from filelock import FileLock, Timeout

    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another process to {purpose}", file=sys.stderr, flush=True)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def require_room(path: Path, size: int) -> None:
    """Fails at once, not after gigabytes, if `size` more bytes cannot fit beside `path`."""
    usage = shutil.disk_usage(path.parent)
    if usage.total and usage.free < size:  # some network file systems report no size at all
        raise OSError(errno.ENOSPC, f"No space left on device ({size:,} bytes needed, {usage.free:,} free)")
