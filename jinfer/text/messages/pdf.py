"""Extracts the text of a PDF. Another process does the work, since a small file can take any time and memory."""

import binascii
import contextlib
import hashlib
import io
import json
import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

MAX_PAGES = 1000
MAX_CHARACTERS = 1 << 22
MAX_SECONDS = 20  # for all the files of a request
MAX_MEMORY_BYTES = 1 << 30

_CACHED_FILES = 1024
_CACHED_CHARACTERS = 1 << 25


class Extracted(NamedTuple):
    text: str  # of the pages that were read
    pages_read: int
    pages: int  # 0 if the file does not open


_cache = OrderedDict[tuple[Hashable, bytes], Extracted]()
_lock = threading.Lock()
_current: ContextVar["_Reader | None"] = ContextVar("pdf_reader", default=None)


@contextlib.contextmanager
def one_request(scope: Hashable) -> Iterator[None]:
    """Marks the PDFs that are read inside the block as one request's. Inside another such block, it does nothing.

    They share one time limit. Their texts are cached only for requests of the same `scope`, since the time saved would
    tell of another user's file.
    """
    token = _current.set(_current.get() or _Reader(scope))
    try:
        yield
    finally:
        _current.reset(token)


def extract(digits: bytes) -> Extracted:
    """Reads a PDF, given in base64, up to the first page that is broken or over a limit.

    Outside `one_request`, the text is shared with nobody.
    """
    reader = _current.get() or _Reader(scope=object())
    return reader.read(digits)


class _Reader:
    """Reads the PDFs of one request, within MAX_SECONDS in all.

    A client sends its files again at each turn, so even a failure is cached. A file that the request's other files
    left too little time for is not, so the next turn reads it.
    """

    def __init__(self, scope: Hashable) -> None:
        self._scope = scope
        self._seconds_left: float = MAX_SECONDS
        self._results: dict[bytes, Extracted] = {}  # a request may be rendered twice, and must then get the same text

    def read(self, digits: bytes) -> Extracted:
        digest = hashlib.sha256(digits).digest()
        if digest not in self._results:
            key = self._scope, digest
            self._results[digest] = _cached(key) or self._extract(digits, key)
        return self._results[digest]

    def _extract(self, digits: bytes, key: tuple[Hashable, bytes]) -> Extracted:
        if self._seconds_left <= 0:
            return Extracted("", 0, 0)
        had_all_the_time = self._seconds_left == MAX_SECONDS
        start = time.monotonic()
        extracted = _extract_in_subprocess(digits, self._seconds_left)
        self._seconds_left -= time.monotonic() - start
        if had_all_the_time or self._seconds_left > 0:
            _store(key, extracted)
        return extracted


def _cached(key: tuple[Hashable, bytes]) -> Extracted | None:
    with _lock:
        if key in _cache:
            _cache.move_to_end(key)
        return _cache.get(key)


def _store(key: tuple[Hashable, bytes], extracted: Extracted) -> None:
    with _lock:
        _cache[key] = extracted
        while len(_cache) > _CACHED_FILES or sum(len(each.text) for each in _cache.values()) > _CACHED_CHARACTERS:
            _cache.popitem(last=False)


def _extract_in_subprocess(digits: bytes, seconds: float) -> Extracted:
    command = [sys.executable, "-P", "-m", __name__, str(MAX_PAGES), str(math.ceil(seconds))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(command, input=digits, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment)
    lines = done.stdout.split(b"\n")[:-1]  # the last is empty, or was cut short
    if not lines:
        return Extracted("", 0, 0)
    pages, *texts = map(json.loads, lines)
    return Extracted("\n\n".join(filter(None, texts)), len(texts), pages)


def _print_pages(max_pages: int, seconds: int) -> None:
    """Prints the number of pages and then each page's text, as lines of JSON. The alarm ends the process."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(seconds)
    with contextlib.suppress(ValueError, OSError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    import pypdf

    pages = pypdf.PdfReader(io.BytesIO(binascii.a2b_base64(sys.stdin.buffer.read() + b"=="))).pages
    print(len(pages), flush=True)
    characters = 0
    for page in pages[:max_pages]:
        text = page.extract_text().strip()
        characters += len(text)
        if characters > MAX_CHARACTERS:
            return
        print(json.dumps(text), flush=True)


if __name__ == "__main__":
    _print_pages(*map(int, sys.argv[1:]))
