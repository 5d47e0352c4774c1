"""A TCP relay between a follower and the coordinator of `jax.distributed`.

JAX aborts a process the moment that this connection breaks, with a page of text and no cause. The relay keeps JAX's end
open, so that the transport can report host 0's death instead.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from jinfer.distributed.rendezvous import RETRY_SECONDS


def relay_to(address: tuple[str, int]) -> str:
    """Starts a relay that lasts as long as the process, and returns its address on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    _start_thread(_accept, listener, address)
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _accept(listener: socket.socket, address: tuple[str, int]) -> None:
    while True:
        client, _ = listener.accept()
        coordinator = _connect(address)
        _start_thread(_forward, client, coordinator)
        _start_thread(_forward, coordinator, client)


def _connect(address: tuple[str, int]) -> socket.socket:
    while True:
        with contextlib.suppress(OSError):  # The coordinator may not have started yet.
            return socket.create_connection(address)
        time.sleep(RETRY_SECONDS)


def _forward(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            target.sendall(data)
    threading.Event().wait()  # Waiting for ever keeps both sockets open.


def _start_thread(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, name="jinfer-relay", daemon=True).start()
