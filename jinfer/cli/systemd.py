"""Telling systemd how the service is doing. Without its NOTIFY_SOCKET, nothing is sent."""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from jinfer.errors import JinferError

log = logging.getLogger(__name__)

LOOK_SECONDS = 5.0  # between two looks at a load
MORE_SECONDS = 120  # that a load asks for whenever it has come further
_LEAST_WORK = 0.05  # of one processor; answering a monitor takes less
_SEND_SECONDS = 2


class Systemd:
    def __init__(self) -> None:
        address, period = os.environ.get("NOTIFY_SOCKET", ""), os.environ.get("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = period.isdecimal() and os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._ping_seconds = int(period) / 4e6 if address and is_ours and int(period) else math.inf
        self._pinged, self._status, self._has_warned = -math.inf, "", False
        self._has_started = threading.Event()

    @contextlib.contextmanager
    def supervising(self) -> Iterator[None]:
        """Until `ready`, the start gets more time while it shows progress. An error is left as the status."""
        self.status("loading the model")
        if self._address:
            threading.Thread(target=self._ask_for_time, name="jinfer-systemd", daemon=True).start()
        try:
            yield
        except (JinferError, OSError) as error:
            self.status(f"error: {error}")
            raise
        finally:
            self._has_started.set()

    def ready(self, status: str) -> None:
        self._has_started.set()
        self.status(status, "READY=1")

    def stopping(self, status: str) -> None:
        self.status(status, "STOPPING=1")

    def status(self, text: str, *more: str) -> None:
        if more or text != self._status:
            self._status = text
            self._send(*more, "STATUS=" + "".join(c if c.isprintable() else " " for c in text[:1000]))

    def ping(self, is_sound: Callable[[], bool]) -> None:
        """Feeds the watchdog, if that is due and all is sound."""
        if self._ping_seconds < math.inf and time.monotonic() - self._pinged >= self._ping_seconds and is_sound():
            self._pinged = time.monotonic()
            self._send("WATCHDOG=1")

    def ping_forever(self) -> None:
        """For a process that has a watch of its own, and whose main thread has other work."""

        def repeat() -> None:
            while True:
                self.ping(lambda: True)
                time.sleep(self._ping_seconds)

        if self._ping_seconds < math.inf:
            threading.Thread(target=repeat, name="jinfer-systemd", daemon=True).start()

    def _ask_for_time(self) -> None:
        from jinfer.engine.watchdog import disk_traffic

        work, traffic = -math.inf, 0
        while not self._has_started.is_set():
            (earlier, before), (work, traffic) = (work, traffic), (time.process_time(), disk_traffic())
            if work - earlier > _LEAST_WORK * LOOK_SECONDS or traffic - before > 1 << 16:
                self._send(f"EXTEND_TIMEOUT_USEC={MORE_SECONDS * 10**6}")
            self._has_started.wait(LOOK_SECONDS)

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(_SEND_SECONDS)
                sender.connect(self._address)
                sender.send("\n".join(lines).encode())
        except OSError as error:
            log.log(logging.DEBUG if self._has_warned else logging.WARNING, "cannot notify systemd: %s", error)
            self._has_warned = True
