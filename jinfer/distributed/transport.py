"""The connections between the first host and its followers, and the watch that is kept on them.

A thread reads each connection, so a death is noticed whatever the other threads wait for.
"""

import contextlib
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jinfer.distributed.wire import Frame, encode, read
from jinfer.errors import UnavailableError
from jinfer.options.hosts import HostOptions

PULSE_SECONDS = 1
SILENCE_SECONDS = 20
PARTING_SECONDS = 2


class _Peer:
    def __init__(self, index: int, connection: socket.socket) -> None:
        self.connection, self.name = connection, f"host {index}"
        self.input_queue: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self.sending, self.gone = threading.Lock(), threading.Event()
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):  # it may have died already
            self.name += f" ({connection.getpeername()[0]})"

    def send(self, data: bytes, patience: float = -1) -> None:
        if self.sending.acquire(timeout=patience):
            try:
                with contextlib.suppress(OSError):  # the reader finds out why
                    self.connection.sendall(data)
            finally:
                self.sending.release()


class Transport:
    """`on_end` is called, on a thread of the link's, if another host ends the run. It gets the reason, or None for
    a clean stop."""

    def __init__(
        self, options: HostOptions, connections: Mapping[int, socket.socket], on_end: Callable[[str | None], None]
    ) -> None:
        self.index, self.count, self.on_end = options.host_index, options.host_count, on_end
        self.address: str = next(iter(connections.values())).getsockname()[0]  # of this host, as the others reach it
        self.ended = threading.Event()
        self.reason: str | None = None
        self._peers = {host: _Peer(host, connection) for host, connection in connections.items()}
        self._deciding = threading.Lock()
        for peer in self._peers.values():
            for job in (self._read, self._pulse):
                threading.Thread(target=job, args=(peer,), name="jinfer-link", daemon=True).start()

    def send(self, hosts: Iterable[int], message: Frame) -> None:
        """To those of the `hosts` that this one is connected to."""
        if peers := [self._peers[host] for host in hosts if host in self._peers]:
            data = encode(message)
            for peer in peers:
                peer.send(data)

    def receive(self, host: int) -> Frame:
        input_queue = self._peers[host].input_queue
        if (message := input_queue.get()).kind == "end":
            input_queue.put(message)
            raise UnavailableError(self.reason or "host 0 has stopped")
        return message

    def gather(self, value: Any) -> list[Any]:
        """Every host gives a value, and gets them all as JSON leaves them."""
        if self.index:
            self.send([0], Frame("mine", value))
            return list(self.receive(0).body)
        values = [value, *(self.receive(host).body for host in self._peers)]
        self.send(self._peers, Frame("all", values))
        return list(json.loads(json.dumps(values)))

    def end(self, reason: str | None) -> None:
        """Tells the others, unless one of them came first, and gives them a moment to leave."""
        self._decide(reason)
        deadline = time.monotonic() + PARTING_SECONDS
        for peer in self._peers.values():
            peer.gone.wait(deadline - time.monotonic())

    def fail(self, reason: str) -> None:
        """Ends the run as another host would, for a thread that watches over a stuck one."""
        if self._decide(reason):
            self.on_end(reason)

    def _decide(self, reason: str | None) -> bool:
        with self._deciding:
            if self.ended.is_set():
                return False
            self.reason = reason
            self.ended.set()
        for peer in self._peers.values():
            peer.send(encode(Frame("end", reason)), patience=PARTING_SECONDS / len(self._peers))
        return True

    def _read(self, peer: _Peer) -> None:
        try:
            while (message := read(peer.connection)).kind != "end":
                if message.kind != "alive":
                    peer.input_queue.put(message)
            reason = message.body
        except TimeoutError:
            reason = f"{peer.name} has been silent for {SILENCE_SECONDS} s"
        except (EOFError, OSError):
            reason = f"{peer.name} has died, or its connection has broken"
        except ValueError as error:
            reason = f"{peer.name} is not understood: {error}"
        is_news = self._decide(reason)
        with contextlib.suppress(OSError):
            peer.connection.shutdown(socket.SHUT_RDWR)  # which frees a sender that it has blocked
        peer.gone.set()
        if is_news:
            self.on_end(reason)
        peer.input_queue.put(Frame("end"))

    def _pulse(self, peer: _Peer) -> None:
        while not self.ended.wait(PULSE_SECONDS):
            peer.send(encode(Frame("alive")))
