"""Adds two deadlines to uvicorn's connections, and a limit on the number of idle ones."""

import asyncio
import logging
import math
import resource
import sys

from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

GRACE_SECONDS = 3  # for open requests to be told that the server ends
_SHARE_OF_FILES = 0.75  # the rest of the limit on open files is for the model, the cache and gRPC
_WARNING_SECONDS = 60
_HANDSHAKE_SECONDS = 10


def max_connections() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else int(limit * _SHARE_OF_FILES)


def handshake_seconds(timeout: int) -> int:
    """Gives the time for a handshake. It is short, since until then a connection cannot be closed to make room."""
    return min(timeout, _HANDSHAKE_SECONDS) if timeout > 0 else _HANDSHAKE_SECONDS


class Connection(H11Protocol):
    """Runs the keep-alive timer whenever no request is open. uvicorn runs it only after a response."""

    _warned_at = -math.inf

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()
        self._make_room()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()

    def shutdown(self) -> None:
        """Ends a request that outlasts the grace period, as if its client had disconnected."""
        super().shutdown()
        self.loop.call_later(GRACE_SECONDS, self.transport.abort)

    @property
    def _is_idle(self) -> bool:
        """Tells whether no request is open, and nothing is left to send."""
        is_answered = self.cycle is None or self.cycle.response_complete
        return is_answered and not self.transport.get_write_buffer_size()

    def _await_headers(self) -> None:
        self._last_active = self.loop.time()
        if self.cycle is None or self.cycle.response_complete:
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _make_room(self) -> None:
        """Closes the connections that have been idle longest, since new ones are reset once the files run out."""
        allowed = max_connections()
        if len(self.connections) <= allowed:
            return
        living = [each for each in self.connections if isinstance(each, Connection) and not each.transport.is_closing()]
        idle = sorted((each for each in living if each._is_idle), key=lambda each: each._last_active)
        for connection in idle[: max(0, len(living) - allowed)]:
            connection.transport.abort()
        if self.loop.time() > Connection._warned_at + _WARNING_SECONDS:
            Connection._warned_at = self.loop.time()
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            log.warning("closing idle connections, since over %d are open and `ulimit -n` is %d", allowed, limit)
