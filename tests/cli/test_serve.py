"""`jinfer serve` as a process."""

import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess

import httpx
import pytest

from tests.serving.http.support import ending

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def started(command, **variables):
    """Gives the process once it is ready, and its log so far."""
    command = [*map(str, command), "--port", "0", "--grpc-port", "0", "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            log = ""
            while "ready" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            yield process, log
        finally:
            process.kill()


def test_tls_keys_sockets_and_a_clean_stop(program, tiny_file, tmp_path):
    certificate = tmp_path / "cert.pem"
    key = tmp_path / "key.pem"
    path = tmp_path / "jinfer.sock"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbffrom-file\r\n\r\n")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    flags = [f"--host=127.0.0.1,{path}", "--ssl-cert-file", certificate, "--ssl-key-file", key, "-fa", "--fit", "off"]
    flags += ["--api-key-file", tmp_path / "keys", "--log-file", tmp_path / "log", "-ngl", 99, "-l", "97+99", "-n", 3]
    command = [program, "serve", "-m", tiny_file("qwen3", "q8_0"), *flags]
    with started(command, LLAMA_API_KEY="from-variable", LLAMA_ARG_ALIAS="name") as (process, log):
        url = re.search(r"https://[\d.:]+", log)[0]
        trust = ssl.create_default_context(cafile=certificate)
        for place, secret in ((None, "from-file"), (str(path), "from-variable")):
            with httpx.Client(base_url=url, transport=httpx.HTTPTransport(trust, uds=place)) as client:
                assert client.post("/completion", json={"prompt": "x"}).status_code == 401
                reply = client.post("/completion", json={"prompt": "x"}, headers={"x-api-key": secret}).json()
                assert (reply["content"], reply["model"]) == ("aaa", "name")
        process.send_signal(signal.SIGTERM)
        assert ending(process) == (0, "stopped\n")
    assert not path.exists() and "--flash-attn has no effect" in log
    assert "ready: 512 tokens" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port TAKEN", "cannot listen on 127.0.0.1 port TAKEN: Address already in use"),
        ("--grpc-port TAKEN", "--grpc-port"),
        (f"-m {__file__}", "not a GGUF file"),
        (f"--ssl-cert-file {__file__}", "as a PEM certificate"),
        (f"--api-key-file {os.devnull}", "holds no key"),
    ],
)
def test_a_failed_start_is_one_line(jinfer_command, tmp_path, flags, message):
    log = tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags, message = (text.replace("TAKEN", str(taken.getsockname()[1])) for text in (flags, message))
        status, _, err = jinfer_command(
            "serve", "-m", "none.gguf", "--port", 0, "--grpc-port", 0, "-lv", 2, "--log-file", log, *flags.split()
        )
    (line,) = err.splitlines()
    assert status and line.startswith("jinfer: error: ") and message in line
    assert log.read_text().endswith(err)
