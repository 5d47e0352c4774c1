"""Talks to the Hugging Face hub. The transfer is done here because hf_hub_download does not resume across runs."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx

from jinfer.errors import HubDownError, ModelError
from jinfer.hub.files import NO_ROOM, locked, publish, require_room, writing
from jinfer.hub.names import is_safe
from jinfer.hub.other_caches import repository_folders
from jinfer.hub.progress import progress

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 0.5, 1.0, 2.0, 4.0  # the waits before each further try
_LONGEST_WAIT = 30  # seconds, whatever Retry-After asks for
_BUSY = 408, 429, 500, 502, 503, 504


@contextmanager
def _reporting_errors(subject: str) -> Iterator[None]:
    """Reports a failed request in one line."""
    kind = ModelError
    try:
        yield
    except errors.GatedRepoError:
        cause = "the repository is gated; accept its terms on the hub, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "no such repository on the hub; if it is private, set HF_TOKEN"
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        kind = HubDownError if status in _BUSY else ModelError
        cause = f"the hub answered {status} {error.response.reason_phrase}"
        if status == 401:
            cause += "; check HF_TOKEN"
    except (httpx.HTTPError, httpx.InvalidURL, errors.OfflineModeIsEnabled) as error:
        kind = HubDownError
        cause = f"cannot reach {constants.ENDPOINT} ({' '.join(str(error).split()) or type(error).__name__})"
    except (ValueError, TypeError, LookupError):
        cause = f"the answer from {constants.ENDPOINT} is not that of a model hub"
    else:
        return
    raise kind(f"{subject}: {cause}")


def _retried(request: Callable[[], T]) -> T:
    """Makes a request, and makes it again a few times while the hub answers that it is busy."""
    for seconds in RETRY_SECONDS:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _BUSY:
                raise
            asked = error.response.headers.get("Retry-After", "")
            wait = min(max(seconds, float(asked)), _LONGEST_WAIT) if asked.isdecimal() else seconds
            log.info("the hub answered %d; trying again in %g s", error.response.status_code, wait)
        time.sleep(wait)
    return request()


def list_files(repository: str) -> tuple[str, list[str]]:
    """Returns the repository's newest commit, and the files in it that are safe to store."""
    with _reporting_errors(repository):
        info = _retried(lambda: HfApi().model_info(repository, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT))
        if not info.sha or not re.fullmatch("[0-9a-f]{7,64}", info.sha):
            raise ValueError
        return info.sha, [file.rfilename for file in info.siblings or [] if is_safe(str(file.rfilename))]


def download(repository: str, commit: str, name: str, path: Path, parts: Path, older: Iterable[Path]) -> None:
    """Fetches a file to `path`. The partial download lies in the folder `parts`.

    `older` are the same file at other commits, one of which may be unchanged.
    """
    subject = f"{repository}/{name}"
    url = hf_hub_url(repository, name, revision=commit)
    with _reporting_errors(subject):
        about = _retried(lambda: get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT))
        etag = about.etag
        size = about.size
        if not etag or size is None:
            raise ValueError
    sha256 = etag if re.fullmatch("[0-9a-f]{64}", etag) else None
    # Only a SHA-256 is sure to be a safe file name, and to belong to one content.
    part = parts / f".{sha256 or hashlib.sha256(f'{name} {etag}'.encode()).hexdigest()}.part"
    with locked(part.with_suffix(".lock"), f"download {name}"), writing(path):
        if path.is_file():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        existing = _find_copy(repository, etag, sha256, size, older)
        if existing:
            _link(existing, path)
            return
        partial = _PartialDownload(part, size)
        with partial.kept_if_resumable():
            require_room(path, size - partial.length)
            partial.complete(url, subject)
        if partial.length != size or sha256 not in (None, partial.digest.hexdigest()):
            part.unlink()
            raise ModelError(f"{subject}: the download is damaged (wrong size or checksum) and was discarded")
        publish(part, path)


def _find_copy(repository: str, etag: str, sha256: str | None, size: int, older: Iterable[Path]) -> Path | None:
    """Finds the same content in another program's cache, or in a file of an older commit."""
    if etag.isalnum():
        for folder in repository_folders(repository):
            if _has_size(folder / "blobs" / etag, size):
                return folder / "blobs" / etag
    if sha256:
        for path in older:
            if _has_size(path, size) and _hash(path).hexdigest() == sha256:
                return path
    return None


class _PartialDownload:
    """The first `length` of a file's `size` bytes, with the hash of what it holds."""

    def __init__(self, path: Path, size: int) -> None:
        path.touch()
        self.path = path
        self.size = size
        self.length = path.stat().st_size
        self.digest = _hash(path)

    @contextmanager
    def kept_if_resumable(self) -> Iterator[None]:
        """Removes the file after a failure, if it is empty or the disk is full."""
        try:
            yield
        except BaseException as error:
            if not self.length or (isinstance(error, OSError) and error.errno in NO_ROOM):
                self.path.unlink()
            raise

    def complete(self, url: str, subject: str) -> None:
        label = f"{'Resuming' if self.length else 'Downloading'} {subject}"
        with progress(label, self.size, self.length) as advance, _reporting_errors(subject):
            # A broken connection is opened again at once, for as long as each one brings the end nearer.
            while self.length < self.size:
                before = self.length
                with suppress(httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError):
                    _retried(lambda: self.extend(url, advance))
                if self.length <= before:
                    raise ModelError(
                        f"{subject}: the connection broke at {self.length:,} of {self.size:,} bytes; "
                        "run again to resume"
                    )

    def extend(self, url: str, advance: Callable[[int], None]) -> None:
        """Appends what one request brings."""
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        if self.length:
            headers["Range"] = f"bytes={self.length}-"
        with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:  # the server ignores Range, and sends everything
                advance(-self.length)
                self.length = 0
                self.digest = hashlib.sha256()
            elif not response.headers.get("Content-Range", "").startswith(f"bytes {self.length}-"):
                raise ValueError
            with self.path.open("ab" if self.length else "wb") as file:
                for data in response.iter_bytes():
                    self.length += file.write(data)
                    self.digest.update(data)
                    advance(len(data))
                    if self.length > self.size:
                        return


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _hash(path: Path) -> "hashlib._Hash":
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


def _link(existing: Path, path: Path) -> None:
    path.unlink(missing_ok=True)  # a symbolic link whose target is gone
    try:
        path.hardlink_to(existing.resolve())
    except OSError:
        path.symlink_to(existing.resolve())
