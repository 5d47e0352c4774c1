"""Serves one POST: reads its body, runs its handler, and sends the result as JSON or as server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving import access_log
from jinfer.serving.http.encoding import encode_in_pieces
from jinfer.serving.limits import MAX_TOTAL_BYTES, SIZE_LIMIT, is_too_large
from jinfer.serving.protocols.base import ProtocolHandler
from jinfer.serving.protocols.errors import StatusError, error_object
from jinfer.serving.protocols.fields import Fields, Json, encode, parse
from jinfer.serving.service import Service

Handler = Callable[[InputProcessor, Fields], ProtocolHandler | Json]

_LARGE_BYTES = 1 << 20
_TOO_LARGE = f"the body is larger than {SIZE_LIMIT}"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def record_error(error: Exception) -> Json:
    """Notes an error in the access log, and gives the error object for the client."""
    described = error_object(error)
    entry = access_log.current.get()
    entry.status = described["code"]
    entry.error = described["type"]
    return described


class HandlerResponse(Response):
    """Runs `handle` in a worker thread, generates if it gives a `ProtocolHandler`, and sends the result.

    An error that comes before the headers is raised, and a later one is sent as an event.
    """

    def __init__(self, service: Service, handle: Handler) -> None:
        super().__init__()
        self._service = service
        self._handle = handle
        self._timeout = service.options.timeout if service.options.timeout > 0 else None
        self._stream: EventStream | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._service.track_request() as input_processor:
                data = await self._read_body(Request(scope, receive))
                result = await _cancel_on_disconnect(self._run(input_processor, data, send), receive)
        except Exception as error:
            if isinstance(error, ClientDisconnect) or not (self._stream and self._stream.has_begun):
                raise
            await self._stream.end(record_error(error))
        else:
            if self._stream:
                await self._stream.end()
            else:
                encoded = await asyncio.to_thread(encode_in_pieces, result)
                await Response(encoded, media_type="application/json")(scope, receive, send)

    async def _run(self, input_processor: InputProcessor, data: bytes, send: Send) -> object:
        """Gives the response's JSON value, or None if it has been streamed."""
        result = await asyncio.to_thread(self._parse_and_handle, input_processor, data)
        if not isinstance(result, ProtocolHandler):
            return result
        access_log.current.get().outputs = result.outputs
        await self._service.wake_if_asleep(input_processor.engine)
        if result.is_streaming:
            self._stream = EventStream(result, send)
            await self._stream.run(self._service.options.sse_ping_interval)
            return None
        await result.run()
        return await asyncio.to_thread(result.full_response)

    def _parse_and_handle(self, input_processor: InputProcessor, data: bytes) -> ProtocolHandler | Json:
        body = _parse(data)
        with input_processor.request_scope(body.get("cache_salt")):
            return self._handle(input_processor, body)

    async def _read_body(self, request: Request) -> bytes:
        chunks = request.stream()
        received = []
        size = 0
        content_length = int(request.headers.get("content-length", 0))
        while max(content_length, size) <= MAX_TOTAL_BYTES:
            try:
                async with asyncio.timeout(self._timeout):
                    received.append(await anext(chunks))
                size += len(received[-1])
            except StopAsyncIteration:
                if size > _LARGE_BYTES:
                    return await asyncio.to_thread(b"".join, received)  # which releases the GIL
                return b"".join(received)
            except TimeoutError:
                raise StatusError(408, f"the body stalled for {self._timeout} seconds") from None
        raise StatusError(413, _TOO_LARGE)


class ActionResponse(HandlerResponse):
    """Runs a `handle` that blocks on the engine. The request's body may be empty."""

    async def _run(self, input_processor: InputProcessor, data: bytes, send: Send) -> object:
        body = await asyncio.to_thread(_parse, data.strip() or b"{}")
        return await self._service.run_action(lambda: self._handle(input_processor, body))


def _parse(data: bytes) -> Fields:
    if is_too_large(data):
        raise StatusError(413, _TOO_LARGE)
    return parse(data)


class EventStream:
    """Sends a handler's events as server-sent events. The headers wait until the engine has accepted the request."""

    def __init__(self, handler: ProtocolHandler, send: Send) -> None:
        self._handler = handler
        self._send = send
        self._clock = asyncio.get_running_loop().time
        self._last_write: float | None = None  # None until the headers have gone

    @property
    def has_begun(self) -> bool:
        return self._last_write is not None

    async def run(self, ping_interval: int) -> None:
        pings = asyncio.create_task(self._keep_alive(ping_interval))
        try:
            await self._handler.run(self._emit)
        finally:
            pings.cancel()

    async def end(self, error: Json | None = None) -> None:
        last = self._handler.stream_terminator
        if error:
            last = self._handler.encode_event(self._handler.error_event(error))
        await self._write(last, more=False)

    async def _emit(self, events: list[Json]) -> None:
        if self._last_write is None:
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._last_write = self._clock()
        if events:
            await self._write(b"".join(map(self._handler.encode_event, events)))

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._last_write = self._clock()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self, interval: int) -> None:
        while interval > 0:
            silence = 0 if self._last_write is None else self._clock() - self._last_write
            if silence >= interval:
                await self._write(b":\n\n")
            else:
                await asyncio.sleep(interval - silence)


async def _cancel_on_disconnect(work: Coroutine[Any, Any, object], receive: Receive) -> object:
    """Runs `work` unless the client disconnects, which is the only message left to receive after the body."""
    working = asyncio.create_task(work)
    listening = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        if working.cancel():
            await asyncio.wait([working])  # so that it writes nothing after the response has ended
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
