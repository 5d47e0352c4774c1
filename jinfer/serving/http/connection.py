"""uvicorn's connection, with the two deadlines that it lacks."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

GRACE_SECONDS = 3  # for open requests to be told that the server ends


class Connection(H11Protocol):
    """uvicorn times only the silence that follows a response. Here that timer runs whenever no request is open."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()

    def shutdown(self) -> None:
        """A request that outlasts the grace ends as if its client had hung up."""
        super().shutdown()
        self.loop.call_later(GRACE_SECONDS, self.transport.abort)

    def _await_headers(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.transport.close)
