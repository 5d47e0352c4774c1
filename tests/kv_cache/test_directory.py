"""The files: their format, who may read them, and what damage, a full disk, a kill or a second server does to them."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from jinfer.errors import RequestError
from jinfer.kv_cache.disk.directory import ENTRIES_DIRECTORY
from jinfer.kv_cache.disk.named_saves import check_name
from jinfer.kv_cache.disk.records import read_record, write_record
from jinfer.kv_cache.scopes import scoped
from tests.kv_cache.support import ROW_BYTES, Server, bytes_in, conversation, entries_in, full_disk

# Written once, by a recurrent `Server` that was asked conversation(IMAGE, 22) with a snapshot at 8, and saved it as
# "named". It stands for what users have on their disks, so it is never made anew.
SAMPLE = Path(__file__).parents[1] / "expected" / "conversations-1"
IMAGE = ~(3 << 100)
FUZZ_ROUNDS = int(os.environ.get("JINFER_FUZZ_ROUNDS", "60"))


@pytest.fixture
def sample(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "sample"))


def test_version_1_opens(sample, caplog):
    assert Server(sample, snapshots=4).ask([*conversation(IMAGE, 10), 0]) == 8
    assert Server(sample, snapshots=4).ask(conversation(IMAGE, 23)) == 22
    assert Server(sample, snapshots=4).restore("named") == conversation(IMAGE, 22) and not caplog.records


def test_version_1_belongs_to_its_owner_and_is_not_written_again(sample):
    def start(owner):
        server = Server(sample, snapshots=4, weights="any")
        server.disk.give_version_1_to(owner)
        return server

    before = entries_in(sample)
    server = start("first")
    assert server.ask(conversation(IMAGE, 23), owner="second") == 0
    assert server.ask(conversation(IMAGE, 23), owner="first", cache_salt="salt") == 0
    with pytest.raises(RequestError, match="another API key"):
        server.restore("named", "second")
    server = start("first")
    assert server.restore("named", "first") == scoped(conversation(IMAGE, 22), "first")
    assert server.save() == 0 and entries_in(sample) == before
    assert server.ask(conversation(IMAGE, 40), owner="first") == 22
    server.save()
    assert start("first").ask(conversation(IMAGE, 41), owner="first") == 40
    assert (
        start("second").ask(conversation(IMAGE, 41), owner="second") == 22
    )  # what the first key has added stays its own


def test_a_later_version_is_left_alone(sample, caplog):
    before = entries_in(sample)
    for path in [sample / "named", *sample.glob("*/*/index")]:
        rewrite(path, {"version": 3})
    server = Server(sample, size=0, snapshots=4)
    server.save()
    assert server.ask(conversation(IMAGE, 23)) == 0 and "in version 3 of the format" in caplog.text
    with pytest.raises(RequestError, match="version 3"):
        server.restore("named")
    assert entries_in(sample) == before


def rewrite(path, changes):
    fields = read_record(path)
    path.unlink()
    write_record(path, fields | changes)


def damage(folder, rng):
    """Also with checksums that are right, which reaches the code behind them."""
    path = rng.choice(sorted(path for path in folder.rglob("*") if path.is_file()))
    data = bytearray(path.read_bytes())
    way = rng.randrange(8)
    if way >= 6:
        path = rng.choice([folder / "named", *sorted(folder.glob("*/*/index"))])
        field, old = rng.choice(list(read_record(path).items()))
        odd = rng.choice([None, True, -1, 1.5, "", "\ud800", "../x", [], [[]], [[1] * 9], {}, {"../x": 0}, [None]])
        return rewrite(path, {field: [*old[:-1], odd] if way == 7 and isinstance(old, list) else odd})
    path.unlink()
    if way == 0:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    if way < 3:
        path.write_bytes([data, data[: rng.randrange(len(data))], data + rng.randbytes(9)][way])
    elif way == 3:
        rng.choice([os.mkfifo, Path.mkdir, lambda path: path.symlink_to(path)])(path)
    elif way == 4:
        shutil.rmtree(rng.choice(sorted(folder.glob("*/entry-*/checkpoint"))))
    return None


@pytest.mark.slow
def test_damage_is_skipped_with_a_warning_and_never_reaches_the_device(tmp_path, caplog):
    skipped = 0
    for seed in range(FUZZ_ROUNDS):
        folder = Path(shutil.copytree(SAMPLE, tmp_path / str(seed)))
        damage(folder, random.Random(seed))
        caplog.clear()
        server = Server(folder, snapshots=4)
        try:
            assert server.restore("named") in (conversation(IMAGE, 22), [], conversation(IMAGE, 22)[:-1])
        except RequestError as error:
            assert "\n" not in str(error)
        cached = server.ask(conversation(IMAGE, 23))
        assert cached == 22 or "skipping" in caplog.text or "index" in rewritten(folder), seed
        skipped += cached < 22
        shutil.rmtree(folder)
    assert skipped > FUZZ_ROUNDS / 2


def rewritten(folder):
    """The names of the records that are whole, but not the sample's. Other tokens in one are no sign of damage."""
    paths = (path for path in folder.glob("*/*/index") if path.is_file())
    return {path.name for path in paths if path.read_bytes() != (SAMPLE / path.relative_to(folder)).read_bytes()}


def test_what_lies_before_the_damage_is_restored_and_the_rest_is_saved_again(sample, caplog):
    indexes = {path.parent: read_record(path) for path in sample.glob("*/*/index")}
    [last] = (path for path, index in indexes.items() if index["kind"] == "pages" and len(index["tokens"][-1]) == 2)
    (last / "checkpoint" / "rows" / "0.0").write_bytes(bytes(2 * ROW_BYTES))
    server = Server(sample, snapshots=4)
    assert server.ask(conversation(IMAGE, 23)) == 8 and "is damaged: 'rows/0.0' has a wrong checksum" in caplog.text
    server.save()
    assert not last.exists() and Server(sample, snapshots=4).restore("named") == conversation(IMAGE, 22)


def test_all_is_private_and_others_files_stay(tmp_path):
    folder = tmp_path / "new" / "saved"
    server = Server(folder)
    server.ask(conversation(2, 9))
    server.save_as("a", conversation(2, 9))
    assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]
    [entry] = (folder / ENTRIES_DIRECTORY).iterdir()
    (folder / "a").unlink()
    outside = tmp_path / "outside"
    outside.mkdir()
    for place in (folder, folder / ENTRIES_DIRECTORY, entry, outside):
        (place / "index.txt").write_text("mine")
    (outside / "index").write_text("mine")
    for prefix in ("entry", "unfinished"):
        (folder / ENTRIES_DIRECTORY / f"{prefix}-{'0' * 32}").symlink_to(outside)
    (folder / "link").symlink_to(outside / "index")
    for name in ("index.txt", "link", ENTRIES_DIRECTORY):
        with pytest.raises(RequestError, match="is not a saved conversation"):
            server.save_as(name, conversation(2, 9))
        with pytest.raises(RequestError, match="cannot be restored"):
            server.restore(name)
    Server(folder, size=0).save()
    left = [Path(top, name) for top, _, names in os.walk(tmp_path) for name in names]
    assert [path.read_text() for path in left] == ["mine"] * 6


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../a", "/a", "a/b", "a\\b", "a\0", "a\n", "\ud800", "é" * 128, None, 5]
)
def test_a_name_cannot_leave_the_folder(name):
    with pytest.raises(RequestError, match="filename must be"):
        check_name(name)


def test_a_full_disk_costs_nothing_that_was_saved(sample):
    (sample / "named").rename(sample / "kept")
    before = entries_in(sample)
    server = Server(sample, size=bytes_in(sample), snapshots=4)
    server.ask(conversation(2, 16))
    for most in (0, 200, ROW_BYTES):
        with full_disk(most), pytest.raises(OSError, match="too large"):
            server.save()
    with full_disk(100), pytest.raises(OSError, match="too large"):
        server.save_as("kept", conversation(IMAGE, 8))
    assert entries_in(sample) == before and Server(sample, snapshots=4).restore("kept") == conversation(IMAGE, 22)
    assert server.save() and Server(sample, snapshots=4).ask(conversation(2, 17)) == 16


@pytest.mark.slow
def test_two_servers_share_a_folder_and_its_budget(tmp_path, caplog):
    def serve(first):
        for length in range(12, 60, 12):
            server = Server(tmp_path, size=size)
            server.ask(conversation(first, length))
            server.save()
        finished.append(first)

    size = 38 * ROW_BYTES  # enough for the two new conversations, once the old one has gone
    finished = []
    old = Server(tmp_path, rows=8, size=size)
    old.ask(conversation(4, 96))
    old.save()
    threads = [threading.Thread(target=serve, args=(first,)) for first in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 2 and bytes_in(tmp_path) <= size
    assert [Server(tmp_path).ask(conversation(first, 49)) for first in (2, 3, 4)] == [48, 48, 0] and not caplog.records


@pytest.mark.slow
def test_kills_at_50_moments_of_a_save(tmp_path):
    command = [sys.executable, "-m", "tests.kv_cache.killing", str(tmp_path), "50"]
    done = subprocess.run(command, cwd=SAMPLE.parents[2], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert report["starts"] == 51 and report["half_written"] >= 10 and "skipping" not in done.stderr
    assert not any(name.startswith("unfinished") for name in entries_in(tmp_path))
