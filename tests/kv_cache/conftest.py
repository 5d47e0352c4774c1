import os
from concurrent.futures import Future

import numpy as np
import pytest

from jinfer.engine import scheduler
from jinfer.kv_cache.disk import cache, entries


class InlineExecutor:
    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


@pytest.fixture
def quick(monkeypatch):
    """For tests of the bookkeeping: no Orbax, syncs or second thread, and a restore resumes once in each step."""

    def write_rows(path, rows):
        path.mkdir()
        np.save(path / "rows.npy", rows)

    monkeypatch.setattr(entries, "write_rows", write_rows)
    monkeypatch.setattr(entries, "read_rows", lambda path: np.load(path / "rows.npy"))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(cache, "ThreadPoolExecutor", InlineExecutor)
    monkeypatch.setattr(scheduler, "STALL_SECONDS", 0)
