"""The hash of a model's whole files, and what is cached of it."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest

from jinfer.weights import content_hash
from jinfer.weights.content_hash import ContentHash
from jinfer.weights.file_watcher import FileWatcher
from jinfer.weights.header import read_header


@pytest.fixture
def path(tiny_file, tmp_path, monkeypatch):
    monkeypatch.setenv("JINFER_CACHE", str(tmp_path / "cache"))
    return Path(shutil.copy(tiny_file("qwen3", "q8_0"), tmp_path))


@pytest.fixture
def reads(monkeypatch):
    found = []
    read = ContentHash._read
    monkeypatch.setattr(ContentHash, "_read", lambda self, file: found.append(file.name) or read(self, file))
    return found


def hash_of(path):
    return ContentHash(FileWatcher([read_header(path)])).future.result(30)


def expected(path):
    return hashlib.sha256(hashlib.sha256(path.read_bytes()).hexdigest().encode()).hexdigest()


def test_it_is_cached_until_the_file_is_written_to(path, reads, monkeypatch):
    monkeypatch.setattr(content_hash, "_SETTLED_NS", -(10**12))
    first = expected(path)
    assert [hash_of(path), hash_of(path)] == [first, first] and len(reads) == 1
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert hash_of(path) == expected(path) != first


def test_a_file_that_has_only_just_been_written_is_not_cached(path, reads, monkeypatch):
    monkeypatch.setattr(content_hash, "_SETTLED_NS", 10**12)
    assert hash_of(path) == hash_of(path) and len(reads) == 2


def test_a_damaged_cache_file_or_a_useless_cache_folder_costs_only_time(path, tmp_path, monkeypatch):
    monkeypatch.setattr(content_hash, "_SETTLED_NS", -(10**12))
    hash_of(path)
    [note] = (tmp_path / "cache" / content_hash.FOLDER).iterdir()
    note.write_bytes(note.read_bytes()[:-9] + b"\xff")
    assert hash_of(path) == expected(path)
    monkeypatch.setenv("JINFER_CACHE", str(path))
    assert hash_of(path) == expected(path)


def test_a_file_that_is_not_the_loaded_one_has_no_hash(path):
    file_watcher = FileWatcher([read_header(path)])
    path.write_bytes(path.read_bytes() + bytes(1))
    with pytest.raises(OSError, match="has changed since it was loaded"):
        ContentHash(file_watcher).future.result(30)
