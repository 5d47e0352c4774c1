import hashlib
import os
import pty
import random
import shutil
import signal
import socket
import sys

import pytest

from jinfer.hub.progress import progress
from jinfer.hub.resolve import resolve
from tests.hub.fake_hub import REPO
from tests.hub.support import refusal, start_python

pytestmark = pytest.mark.slow

NAME = "m-Q4_K_M.gguf"
DATA = random.Random(0).randbytes(200_000)
FETCH = f"print(resolve({REPO!r}))"


@pytest.fixture(autouse=True)
def model(hub):
    hub.files[NAME] = DATA


def leftovers(cache):
    """The sizes of the files that hold any of a model, by suffix."""
    files = [path for path in cache.rglob("*") if path.is_file() and path.suffix not in (".json", ".lock")]
    return [(path.suffix, path.stat().st_size) for path in files]


def test_download_says_one_line(cache, capfd):
    assert resolve(hf_repo=REPO).read_bytes() == DATA
    assert capfd.readouterr() == ("", f"Downloading {REPO}/{NAME} (200.0 kB)\n")
    assert leftovers(cache) == [(".gguf", len(DATA))]


def test_a_terminal_gets_a_bar(monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(reader, "rb", 0) as screen, os.fdopen(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with progress("[/a]", 2000, done=500) as advance:
            advance(1500)
        shown = b""
        while b"\x1b[?25h" not in shown:  # the cursor comes back last
            shown += screen.read(4096)
    assert b"[/a]" in shown and b"2.0/2.0 kB" in shown


@pytest.mark.parametrize(("honours_range", "start"), [(True, 70_000), (False, 0)])
def test_a_later_run_resumes(hub, cache, honours_range, start):
    hub.cuts = [70_000, 0]
    assert "broke at 70,000 of 200,000 bytes" in refusal(resolve, REPO)
    assert leftovers(cache) == [(".part", 70_000)]
    assert "not cached" in refusal(resolve, REPO, offline=True)
    hub.honours_range = honours_range
    hub.files["README.md"] = b"a new commit"
    assert resolve(REPO).read_bytes() == DATA
    assert hub.transfers[-1] == (NAME, start)
    assert leftovers(cache) == [(".gguf", len(DATA))]


def test_a_broken_connection_is_taken_up_quietly(hub, capfd):
    hub.cuts = [50_000, 50_000]
    assert resolve(REPO).read_bytes() == DATA
    assert [start for _, start in hub.transfers] == [0, 50_000, 100_000]
    assert capfd.readouterr().err.count("\n") == 1


def test_a_changed_file_starts_again(hub):
    hub.cuts = [70_000, 0]
    refusal(resolve, REPO)
    hub.files[NAME] = DATA[::-1]
    assert resolve(REPO).read_bytes() == DATA[::-1]


def test_a_damaged_download_is_discarded(hub, cache):
    hub.damages = True
    assert "checksum" in refusal(resolve, REPO)
    assert leftovers(cache) == []


def test_finished_parts_outlive_a_new_commit(hub):
    first, second = (f"Q8_0/m-0000{i}-of-00002.gguf" for i in (1, 2))
    hub.files = {first: DATA, second: DATA[::-1]}
    hub.cuts = [None, 0]
    refusal(resolve, REPO)
    assert "not cached" in refusal(resolve, REPO, offline=True)
    hub.files["README.md"] = b"a new commit"
    hub.transfers = []
    path = resolve(REPO)
    assert path.match(first) and path.read_bytes() == DATA
    assert (path.parents[1] / second).read_bytes() == DATA[::-1]
    assert hub.transfers == [(second, 0)]


def test_a_missing_part_is_found_before_any_download(hub):
    hub.files = {"m-00001-of-00002.gguf": DATA}
    assert "lacks m-00002-of-00002.gguf" in refusal(resolve, REPO)
    assert hub.transfers == []


def test_the_hugging_face_cache_is_reused(hub, tmp_path):
    blobs = tmp_path / "hf" / "models--Owner--Model" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / hashlib.sha256(DATA).hexdigest()).write_bytes(DATA)
    assert resolve(REPO).read_bytes() == DATA
    assert hub.transfers == []


def test_names_that_leave_the_cache_are_ignored(hub, tmp_path):
    hub.files = {"../../../../../../../m.gguf": DATA, str(tmp_path / "m.gguf"): DATA}
    assert "neither a GGUF model nor safetensors" in refusal(resolve, REPO)
    assert list(tmp_path.rglob("*.gguf")) == []


def test_a_gated_repository_needs_a_token(hub, monkeypatch):
    hub.token = "hf_example"
    assert "gated" in refusal(resolve, REPO)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert resolve(REPO).read_bytes() == DATA


def test_an_unknown_repository(cache):
    assert refusal(resolve, "Owner/Other").startswith("Owner/Other: no such repository")
    assert not cache.exists()


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, b"bad"), "answered 400"),
        ((200, b"<html>Log in</html>"), "not that of a model hub"),
        ((200, b'{"id": "a/b", "sha": "../.."}'), "not that of a model hub"),
    ],
)
def test_a_bad_answer_is_not_retried(hub, capfd, answer, cause):
    hub.answer = answer
    assert cause in refusal(resolve, REPO)
    assert len(hub.requests) == 1 and capfd.readouterr().err == ""


@pytest.mark.parametrize("number", [1, 2, 3, 4, 5])
def test_a_busy_hub_is_asked_again_at_any_point(hub, number):
    hub.busy = {number}
    hub.cuts = [1000]
    assert resolve(REPO).read_bytes() == DATA and len(hub.requests) > number


def test_a_hub_that_stays_busy_is_given_up(hub):
    hub.answer = 503, b"busy"
    assert "answered 503" in refusal(resolve, REPO) and len(hub.requests) == 3


def test_no_network(use_endpoint):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        use_endpoint(url)
        [line] = start_python(FETCH).communicate()[1].splitlines()
    assert line.startswith(f"{REPO}: cannot reach {url}")


def test_a_disk_that_fills_up(cache):
    process = start_python(f"resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); {FETCH}")
    _, line = process.communicate()[1].splitlines()
    assert line.startswith("cannot write") and NAME in line
    assert leftovers(cache) == []


def test_a_disk_that_is_too_small(hub, cache, monkeypatch):
    usage = shutil.disk_usage(os.curdir)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "200,000 bytes needed, 1,000 free" in refusal(resolve, REPO)
    assert hub.transfers == [] and leftovers(cache) == []


def test_a_cache_that_cannot_be_made(cache):
    cache.touch()
    assert refusal(resolve, REPO).startswith(f"cannot write {cache}")


def test_an_interrupt_keeps_only_the_partial_download(hub, cache):
    hub.go_on.clear()
    process = start_python(FETCH)
    while not (hub.halfway.is_set() and any(size for _, size in leftovers(cache))):
        assert process.poll() is None
        hub.go_on.wait(0.02)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1].endswith("KeyboardInterrupt\n")
    [(suffix, size)] = leftovers(cache)
    hub.go_on.set()
    assert resolve(REPO).read_bytes() == DATA
    assert suffix == ".part" and hub.transfers[-1] == (NAME, size)


def test_two_processes_download_once(hub):
    hub.go_on.clear()
    first = start_python(FETCH)
    assert hub.halfway.wait(120)
    second = start_python(FETCH)
    assert second.stderr.readline().startswith("Waiting for another process")
    hub.go_on.set()
    assert first.communicate()[0] == second.communicate()[0] == f"{resolve(REPO)}\n"
    assert hub.transfers == [(NAME, 0)]
