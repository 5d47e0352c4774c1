"""Runs the HTTP and gRPC servers on one event loop, in a thread of its own."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import uvicorn
import uvloop

from jinfer.errors import RequestError
from jinfer.serving.http.app import make_app
from jinfer.serving.http.connection import GRACE_SECONDS, Connection, handshake_seconds
from jinfer.serving.http.sockets import BACKLOG
from jinfer.serving.service import Service

_WORKER_THREADS = 32  # at most; asyncio's few could all be waiting for slow requests, such as those with a PDF


class _Loop(uvloop.Loop):
    """The servers' event loop. uvloop is used since each token wakes the loop, on a core that the kernels need."""

    def __init__(self, handshake_seconds: float) -> None:
        super().__init__()
        self._handshake_seconds = handshake_seconds

    async def create_server(self, *arguments: Any, **options: Any) -> Any:
        """Sets the deadline of a TLS handshake, for which uvicorn has no option."""
        if options.get("ssl"):
            options["ssl_handshake_timeout"] = self._handshake_seconds
        return await super().create_server(*arguments, **options)


class RunningServers(NamedTuple):
    loop: asyncio.AbstractEventLoop
    ended: Future[None]  # it is done early only if the servers fail

    def is_responsive(self, seconds: float) -> bool:
        """Tells whether the event loop runs a callback within this time."""
        called = Future[None]()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(called.set_result, None)
        return bool(wait([called], seconds).done)


@contextlib.contextmanager
def run_servers(service: Service, sockets: list[socket.socket]) -> Iterator[RunningServers]:
    """Serves HTTP on `sockets`, and gRPC on its port, until the block ends."""
    http = uvicorn.Server(_uvicorn_config(service))
    started = threading.Event()
    ended = Future[None]()
    loop = _Loop(handshake_seconds(service.options.timeout))
    loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS, "jinfer-requests"))

    async def serve() -> None:
        async with contextlib.AsyncExitStack() as stack:
            if service.options.grpc_port:
                from jinfer.serving.grpc.server import start

                grpc_server = await start(service)
                stack.push_async_callback(grpc_server.stop, GRACE_SECONDS)
            started.set()
            await http.serve(sockets)

    def run() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                asyncio.set_event_loop(loop)
                runner.run(serve())
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)
        started.set()

    threading.Thread(target=run, name="jinfer-servers", daemon=True).start()
    started.wait()
    try:
        if ended.done():
            ended.result()
        yield RunningServers(loop, ended)
    finally:
        http.should_exit = True
        with contextlib.suppress(TimeoutError):
            ended.result(3 * GRACE_SECONDS)


def _uvicorn_config(service: Service) -> uvicorn.Config:
    options = service.options
    if options.ssl_key_file and not options.ssl_cert_file:
        raise RequestError("--ssl-key-file needs --ssl-cert-file")
    config = uvicorn.Config(
        make_app(service),
        ssl_certfile=options.ssl_cert_file,
        ssl_keyfile=options.ssl_key_file,
        timeout_keep_alive=options.timeout if options.timeout > 0 else 2**31,
        backlog=BACKLOG,
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    try:
        config.load()
    except OSError as error:
        files = " and ".join(filter(None, (options.ssl_cert_file, options.ssl_key_file)))
        raise RequestError(f"cannot use {files} as a PEM certificate and its key: {error.strerror}") from None
    return config
