"""Opens the sockets that --host and --port name."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinfer.errors import JinferError
from jinfer.options.server import ServerOptions

BACKLOG = 2048


@contextlib.contextmanager
def listen(options: ServerOptions) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        sockets = []
        port = options.port
        for host in dict.fromkeys(options.host):
            is_unix = host.endswith(".sock")
            try:
                listener = stack.enter_context(_unix(Path(host)) if is_unix else _tcp(host, port, options.timeout))
            except (OSError, UnicodeError) as error:
                where = host if is_unix else f"{host} port {port}"
                raise JinferError(f"cannot listen on {where}: {failure_cause(error)}") from None
            sockets.append(listener)
            if not is_unix:
                port = listener.getsockname()[1]  # with port 0, all hosts get the same free port
        yield sockets


def failure_cause(error: Exception) -> str:
    """Says why a socket could not be opened, in the system's words where it has any."""
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else str(error)


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Gives a host's address family and socket address. IPv4 wins if the host has both."""
    family, *_, socket_address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
    return family, socket_address


def address(listener: socket.socket, scheme: str) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def grpc_socket(options: ServerOptions) -> str | None:
    """Returns gRPC's address if --host has only Unix sockets, since no TCP port may be opened then."""
    if all(host.endswith(".sock") for host in options.host):
        return f"unix:{options.host[0].removesuffix('.sock')}.grpc.sock"
    return None


def _tcp(host: str, port: int, timeout: int) -> socket.socket:
    family, socket_address = resolve(host, port)
    listener = socket.create_server(socket_address, family=family, backlog=BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token waits
    if timeout > 0 and hasattr(socket, "TCP_USER_TIMEOUT"):  # drops a client that stops reading, or vanishes
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(1000 * timeout, 2**31 - 1))
    return listener


@contextlib.contextmanager
def _unix(path: Path) -> Iterator[socket.socket]:
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(BlockingIOError):
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:  # a killed server left it behind
                path.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        try:
            listener.listen(BACKLOG)
            yield listener
        finally:
            path.unlink(missing_ok=True)
