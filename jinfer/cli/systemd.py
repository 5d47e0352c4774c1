"""Reports the service's state to systemd. Nothing is sent unless NOTIFY_SOCKET is set."""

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

POLL_SECONDS = 5.0  # between two checks of a load's progress
EXTEND_SECONDS = 120  # that a load asks for whenever it has made progress
_MIN_CPU_SHARE = 0.05  # of one processor; answering a monitor takes less
_SEND_SECONDS = 2


class Systemd:
    """Speaks the sd_notify protocol: readiness, status, the watchdog and the start's timeout."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        period = os.environ.get("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_ours = period.isdecimal() and os.environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._ping_seconds = int(period) / 4e6 if address and is_ours and int(period) else math.inf
        self._pinged = -math.inf
        self._status = ""
        self._has_warned = False
        self._has_started = threading.Event()

    @contextlib.contextmanager
    def supervising(self) -> Iterator[None]:
        """Extends the start's timeout while it makes progress, until `ready`. An error is left as the status."""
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

    def ping(self, is_healthy: Callable[[], bool]) -> None:
        """Feeds the watchdog, if that is due and the service is healthy."""
        if self._ping_seconds < math.inf and time.monotonic() - self._pinged >= self._ping_seconds and is_healthy():
            self._pinged = time.monotonic()
            self._send("WATCHDOG=1")

    def ping_forever(self) -> None:
        """Feeds the watchdog from a thread, for a process that watches itself and whose main thread is busy."""

        def repeat() -> None:
            while True:
                self.ping(lambda: True)
                time.sleep(self._ping_seconds)

        if self._ping_seconds < math.inf:
            threading.Thread(target=repeat, name="jinfer-systemd", daemon=True).start()

    def _ask_for_time(self) -> None:
        from jinfer.engine.watchdog import disk_traffic

        last_cpu_seconds = -math.inf
        last_traffic = 0
        while not self._has_started.is_set():
            cpu_seconds = time.process_time()
            traffic = disk_traffic()
            if cpu_seconds - last_cpu_seconds > _MIN_CPU_SHARE * POLL_SECONDS or traffic - last_traffic > 1 << 16:
                self._send(f"EXTEND_TIMEOUT_USEC={EXTEND_SECONDS * 10**6}")
            last_cpu_seconds = cpu_seconds
            last_traffic = traffic
            self._has_started.wait(POLL_SECONDS)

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
