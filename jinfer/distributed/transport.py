"""Carries frames between host 0 and its followers, and detects a host that dies or hangs.

A thread reads each connection, so a death is noticed whatever the other threads wait for. The transport uses plain
sockets, since a gRPC stream takes about three times the CPU time for the dozen small frames of a decode step.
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

HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 20
SHUTDOWN_SECONDS = 2


class _Peer:
    def __init__(self, index: int, connection: socket.socket) -> None:
        self.connection = connection
        self.name = f"host {index}"
        self.received: queue.SimpleQueue[Frame] = queue.SimpleQueue()
        self.closed = threading.Event()
        self._send_lock = threading.Lock()
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):  # The peer may have died already.
            self.name += f" ({connection.getpeername()[0]})"

    def send(self, data: bytes, lock_timeout: float = -1) -> None:
        if self._send_lock.acquire(timeout=lock_timeout):
            try:
                with contextlib.suppress(OSError):  # The reader thread reports the cause.
                    self.connection.sendall(data)
            finally:
                self._send_lock.release()


class Transport:
    """Sends and receives frames over the connections of one host.

    If another host ends the run, `on_end` is called on a reader thread, with the reason, or with None for a clean stop.
    """

    def __init__(
        self, options: HostOptions, connections: Mapping[int, socket.socket], on_end: Callable[[str | None], None]
    ) -> None:
        self.index = options.host_index
        self.count = options.host_count
        self.on_end = on_end
        self.address: str = next(iter(connections.values())).getsockname()[0]  # The others reach this host here.
        self.ended = threading.Event()
        self.reason: str | None = None
        self._peers = {host: _Peer(host, connection) for host, connection in connections.items()}
        self._end_lock = threading.Lock()
        for peer in self._peers.values():
            for loop in (self._read_frames, self._send_heartbeats):
                threading.Thread(target=loop, args=(peer,), name="jinfer-transport", daemon=True).start()

    def send(self, hosts: Iterable[int], frame: Frame) -> None:
        """Sends a frame to those of the `hosts` that this one is connected to."""
        peers = [self._peers[host] for host in hosts if host in self._peers]
        if peers:
            data = encode(frame)
            for peer in peers:
                peer.send(data)

    def receive(self, host: int) -> Frame:
        """Waits for a host's next frame. Raises UnavailableError once the run has ended."""
        received = self._peers[host].received
        frame = received.get()
        if frame.kind == "end":
            received.put(frame)
            raise UnavailableError(self.reason or "host 0 has stopped")
        return frame

    def all_gather(self, value: Any) -> list[Any]:
        """Returns the value of every host, on every host, each after a round trip through JSON."""
        if self.index:
            self.send([0], Frame("mine", value))
            return list(self.receive(0).body)
        values = [value, *(self.receive(host).body for host in self._peers)]
        self.send(self._peers, Frame("all", values))
        return list(json.loads(json.dumps(values)))

    def end(self, reason: str | None) -> None:
        """Ends the run, unless another host has done so first, and gives the others a moment to disconnect."""
        self._announce_end(reason)
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        for peer in self._peers.values():
            peer.closed.wait(deadline - time.monotonic())

    def fail(self, reason: str) -> None:
        """Ends the run and calls `on_end`, as if another host had failed. This is for watchdog threads."""
        if self._announce_end(reason):
            self.on_end(reason)

    def _announce_end(self, reason: str | None) -> bool:
        """Records why the run ends, and tells the peers. Only the first call does so, and returns True."""
        with self._end_lock:
            if self.ended.is_set():
                return False
            self.reason = reason
            self.ended.set()
        for peer in self._peers.values():
            peer.send(encode(Frame("end", reason)), lock_timeout=SHUTDOWN_SECONDS / len(self._peers))
        return True

    def _read_frames(self, peer: _Peer) -> None:
        try:
            while (frame := read(peer.connection)).kind != "end":
                if frame.kind != "alive":
                    peer.received.put(frame)
            reason = frame.body
        except TimeoutError:
            reason = f"{peer.name} has been silent for {SILENCE_SECONDS} s"
        except (EOFError, OSError):
            reason = f"{peer.name} has died, or its connection has broken"
        except ValueError as error:
            reason = f"{peer.name} is not understood: {error}"
        is_first = self._announce_end(reason)
        with contextlib.suppress(OSError):
            peer.connection.shutdown(socket.SHUT_RDWR)  # This frees any thread that is blocked in `send`.
        peer.closed.set()
        if is_first:
            self.on_end(reason)
        peer.received.put(Frame("end"))

    def _send_heartbeats(self, peer: _Peer) -> None:
        while not self.ended.wait(HEARTBEAT_SECONDS):
            peer.send(encode(Frame("alive")))
