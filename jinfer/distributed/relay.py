"""A follower's way to the coordinator of `jax.distributed`.

JAX aborts a process the moment that this connection breaks, with a page of text and no cause. The relay keeps JAX's end
open, which leaves it to the link to report the first host's death.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from jinfer.distributed.rendezvous import RETRY_SECONDS


def relay_to(address: tuple[str, int]) -> str:
    """Gives the address on loopback that leads there, for as long as the process lives."""
    listener = socket.create_server(("127.0.0.1", 0))
    _start(_accept, listener, address)
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _accept(listener: socket.socket, address: tuple[str, int]) -> None:
    while True:
        near, far = listener.accept()[0], _connect(address)
        _start(_copy, near, far)
        _start(_copy, far, near)


def _connect(address: tuple[str, int]) -> socket.socket:
    while True:
        with contextlib.suppress(OSError):  # the coordinator may not have started yet
            return socket.create_connection(address)
        time.sleep(RETRY_SECONDS)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    threading.Event().wait()  # which keeps both sockets open


def _start(job: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=job, args=arguments, name="jinfer-relay", daemon=True).start()
