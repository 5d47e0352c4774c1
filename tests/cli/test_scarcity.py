"""Too few files, too little memory, and a full disk."""

import contextlib
import logging
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from jinfer.cli.log import LogOptions, set_up_log
from tests.cli.test_serve import started
from tests.serving.http.support import ending

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and /dev/full")


def limited(limit, *command):
    return ["sh", "-c", f'ulimit {limit} && exec "$@"', "sh", *command]


@pytest.mark.slow
def test_idle_connections_make_way_for_new_ones(program, tiny_file):
    command = limited("-n 256", program, "serve", "-m", tiny_file("qwen3", "q8_0"))
    with started(command) as (process, log), contextlib.ExitStack() as stack:
        url = httpx.URL(re.search(r"http://[\d.:]+", log)[0])
        busy = stack.enter_context(socket.create_connection((url.host, url.port), 60))
        busy.sendall(b"POST /tokenize HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n{")
        for _ in range(300):
            stack.enter_context(socket.create_connection((url.host, url.port)))
        assert httpx.get(url.join("/health"), timeout=60, trust_env=False).status_code == 200
        busy.sendall(b"}")
        assert busy.recv(12) == b"HTTP/1.1 200"
        process.send_signal(signal.SIGTERM)
        warning = "closing idle connections, since over 192 are open and `ulimit -n` is 256"
        assert ending(process) == (0, f"{warning}\nstopped\n")


def test_a_failure_under_a_limit_on_memory_is_one_line():
    failing = "from jinfer.cli import main; main.run = lambda _: bytearray(1 << 34); main.main()"
    done = subprocess.run(limited("-v 1000000", sys.executable, "-c", failing), capture_output=True, text=True)
    line = "jinfer: error: MemoryError; `ulimit -v` allows only 976 MiB, which may be too little\n"
    assert (done.returncode, done.stderr) == (1, line)


@pytest.mark.parametrize("limit", ["-v 100000", "-v 400000", "-v 600000", "-d 200000"])
def test_a_limit_under_which_libraries_abort_is_refused(program, tiny_file, limit):
    command = limited(limit, program, "chat", "-m", tiny_file("qwen3", "q8_0"), "-p", "Hi")
    done = subprocess.run(command, capture_output=True, text=True)
    line = rf"jinfer: error: `ulimit {limit[:2]}` allows only \d+ MiB, and on \d+ cores jinfer needs [^\n]*\n"
    assert done.returncode == 1 and re.fullmatch(line, done.stderr)


def test_a_log_on_a_full_disk_is_one_line(monkeypatch, capsys):
    log = logging.getLogger("jinfer")
    monkeypatch.setattr(log, "handlers", [])
    level = log.level
    set_up_log(LogOptions(log_file="/dev/full"))
    for _ in range(3):
        log.info("news")
    log.setLevel(level)
    with contextlib.suppress(OSError):
        log.handlers[0].close()
    assert capsys.readouterr().err == "cannot write the log to /dev/full: No space left on device\n"
