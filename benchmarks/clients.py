"""A `jinfer serve` of the benchmark's own, on loopback, and clients that take little of its processors' time."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.machine import JINFER

HOST = "127.0.0.1"


@dataclass
class Server:
    process: psutil.Process
    port: int
    grpc_port: int

    @contextlib.contextmanager
    def request(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """Leaving the block hangs up."""
        with contextlib.closing(self.send(path, body)) as connection, connection.getresponse() as response:
            yield response

    def send(self, path: str, body: object = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(HOST, self.port, timeout=3600)
        data = None if body is None else json.dumps(body)
        connection.request("POST" if data else "GET", path, data, {"Content-Type": "application/json"})
        return connection

    def stream(self, prompt: list[int], **options: object) -> Iterator[dict]:
        """One item for each token."""
        with self.request("/completion", {"prompt": prompt, "stream": True, "return_tokens": True, **options}) as reply:
            if reply.status != 200:
                raise RuntimeError(reply.read().decode())
            for line in reply:
                if line.startswith(b"data: {") and (event := json.loads(line[5:])).get("tokens"):
                    yield event

    def open_requests(self) -> int:
        with self.request("/metrics") as response:
            values = dict(line.split() for line in response.read().decode().splitlines() if not line.startswith("#"))
        return int(sum(float(values[f"llamacpp:requests_{kind}"]) for kind in ("processing", "deferred")))

    def is_ready(self) -> bool:
        with contextlib.suppress(ConnectionError), self.request("/health") as response:
            return response.status == 200
        return False


@contextlib.contextmanager
def serving(model: Path, *flags: object, log: Path | None = None) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    command = [JINFER, "serve", "-m", model, "--host", HOST, "--port", ports[0], "--grpc-port", ports[1], "--metrics"]
    with (
        log.open("w+") if log else tempfile.TemporaryFile("w+") as output,
        subprocess.Popen([*map(str, [*command, *flags])], stderr=output) as process,
    ):
        try:
            server = Server(psutil.Process(process.pid), *ports)
            while not server.is_ready():
                if process.poll() is not None:
                    output.seek(0)
                    sys.exit(f"jinfer serve failed:\n{output.read()}")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()
