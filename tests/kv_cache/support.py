"""A disk cache for the scheduler's fake device, which checks every page and state that it is given back."""

import contextlib
import json
import math
import resource
from concurrent.futures import Future

import numpy as np

from jinfer.kv_cache.disk.cache import DiskCache
from jinfer.kv_cache.disk.directory import ENTRIES_DIRECTORY, CacheDirectory
from jinfer.kv_cache.disk.entries import PAGES, SNAPSHOTS
from jinfer.kv_cache.disk.tasks import DiskTask
from jinfer.kv_cache.scopes import NO_OWNER
from tests.engine.test_scheduler import PAGE, Machine

ROW_BYTES = 1024


class JsonCodec:
    size = ROW_BYTES

    def pack(self, row, into):
        into[:] = np.frombuffer(json.dumps(row, separators=",:").encode().ljust(self.size), np.uint8)

    def unpack(self, data):
        row = json.loads(data.tobytes())
        return {int(offset): tokens for offset, tokens in row.items()} if isinstance(row, dict) else row


class Server(Machine):
    """An entry takes up to `rows` rows. With `weights` of None, the test sets the result of `content_hash`."""

    def __init__(self, path, rows=4, size=math.inf, fingerprint="model", snapshots=None, weights="same", **options):
        super().__init__(snapshots=snapshots, **options)
        kinds = [PAGES] if snapshots is None else [PAGES, SNAPSHOTS]
        self.content_hash = Future()
        if weights:
            self.content_hash.set_result(weights)
        folder = CacheDirectory(path, fingerprint, self.content_hash, size)
        self.disk = DiskCache(folder, PAGE, dict.fromkeys(kinds, JsonCodec()))
        self.disk.entry_bytes = rows * ROW_BYTES
        self.scheduler.disk = self

    def remember(self, sequence):
        pass

    def prefetch(self, tokens, match):
        has_longer_prefix = self.disk.has_longer_prefix(self.cache, tokens, match)
        return DiskTask(self.disk.restore(self.cache, tokens)) if has_longer_prefix else None

    def ask(self, prompt, **options):
        """Returns the number of tokens that were not computed."""
        sequence = self.add(prompt, **options)
        self.finish()
        return sequence.cached

    def save(self):
        return run_to_end(self.disk.save_all(self.cache))

    def save_as(self, name, tokens, owner=NO_OWNER):
        return run_to_end(self.disk.save_as(name, owner, self.cache, tokens))

    def restore(self, name, owner=NO_OWNER):
        return run_to_end(self.disk.restore_from(name, owner, self.cache, self.pages * PAGE))[0]


def run_to_end(coroutine):
    task = DiskTask(coroutine)
    task.run()
    return task.result


def conversation(first, length):
    """Those with another `first` token have nothing in common."""
    return [first] + [1] * (length - 1)


def entries_in(path):
    return {entry.name for entry in (path / ENTRIES_DIRECTORY).iterdir()}


def bytes_in(path):
    return sum(part.stat().st_size for part in (path / ENTRIES_DIRECTORY).rglob("*") if part.is_file())


@contextlib.contextmanager
def full_disk(most):
    """No file of this process can grow past so many bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
