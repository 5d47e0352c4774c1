"""Opening the sockets that --host and --port name."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from jinfer.errors import JinferError
from jinfer.options.server import ServerOptions

BACKLOG = 2048


@contextlib.contextmanager
def listen(options: ServerOptions) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        sockets, port = [], options.port
        for host in dict.fromkeys(options.host):
            is_file = host.endswith(".sock")
            try:
                sockets.append(stack.enter_context(_unix(Path(host)) if is_file else _tcp(host, port, options.timeout)))
            except (OSError, UnicodeError) as error:
                number = getattr(error, "errno", None) or 0
                cause = os.strerror(number) if number > 0 else error
                raise JinferError(f"cannot listen on {host if is_file else f'{host} port {port}'}: {cause}") from None
            port = port if is_file else sockets[-1].getsockname()[1]  # port 0 is the same free one for all
        yield sockets


def address(listener: socket.socket, scheme: str) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def grpc_socket(options: ServerOptions) -> str | None:
    """Returns gRPC's address if --host has only Unix sockets, since no TCP port may be opened then."""
    if all(host.endswith(".sock") for host in options.host):
        return f"unix:{options.host[0].removesuffix('.sock')}.grpc.sock"
    return None


def _tcp(host: str, port: int, timeout: int) -> socket.socket:
    family, *_, where = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))  # IPv4 if it has both
    listener = socket.create_server(where, family=family, backlog=BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it, so no token waits
    if timeout > 0 and hasattr(socket, "TCP_USER_TIMEOUT"):  # a client that stops reading, or vanishes, has hung up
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
