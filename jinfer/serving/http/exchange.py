"""One POST: reading its body, working while the client waits, and sending the answer whole or as events."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from jinfer.engine.prompts import Prompter
from jinfer.serving.dialects.answer import Answer
from jinfer.serving.dialects.errors import StatusError, describe
from jinfer.serving.dialects.fields import MAX_TOTAL_BYTES, SIZE_LIMIT, Fields, Json, encode, is_too_large, parse
from jinfer.serving.service import Service

Handler = Callable[[Prompter, Fields], Answer | Json]

_TOO_LARGE = f"the body is larger than {SIZE_LIMIT}"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


class Exchange(Response):
    """`handle` runs in a thread. An error that comes before the headers is raised, and a later one is an event."""

    def __init__(self, service: Service, handle: Handler) -> None:
        super().__init__()
        self._service, self._handle = service, handle
        self._patience = service.options.timeout if service.options.timeout > 0 else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prompter = self._service.prompter
        data = await self._read(Request(scope, receive))

        async def respond() -> None:
            result = await asyncio.to_thread(lambda: self._handle(prompter, _parse(data)))
            if not isinstance(result, Answer):
                await json_response(result)(scope, receive, send)
            elif result.streams:
                await EventStream(result, send).run(self._service.options.sse_ping_interval)
            else:
                await result.run()
                await json_response(await asyncio.to_thread(result.whole))(scope, receive, send)

        await _unless_hung_up(respond(), receive)

    async def _read(self, request: Request) -> bytes:
        data, chunks = bytearray(), request.stream()
        promised = int(request.headers.get("content-length", 0))
        while max(promised, len(data)) <= MAX_TOTAL_BYTES:
            try:
                async with asyncio.timeout(self._patience):
                    data += await anext(chunks)
            except StopAsyncIteration:
                return bytes(data)
            except TimeoutError:
                raise StatusError(408, f"the body stalled for {self._patience} seconds") from None
        raise StatusError(413, _TOO_LARGE)


def _parse(data: bytes) -> Fields:
    if is_too_large(data):
        raise StatusError(413, _TOO_LARGE)
    return parse(data)


class EventStream:
    def __init__(self, answer: Answer, send: Send) -> None:
        self._answer, self._send = answer, send
        self._clock = asyncio.get_running_loop().time
        self._last_write: float | None = None  # None until the headers have gone

    async def run(self, ping_interval: int) -> None:
        pings = asyncio.create_task(self._keep_alive(ping_interval))
        try:
            await self._answer.run(self._emit)
            last = self._answer.ending
        except Exception as error:
            if self._last_write is None:
                raise
            last = self._answer.frame(self._answer.failure(describe(error)))
        finally:
            pings.cancel()
        await self._write(last, more=False)

    async def _emit(self, events: list[Json]) -> None:
        if self._last_write is None:
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._last_write = self._clock()
        if events:
            await self._write(b"".join(map(self._answer.frame, events)))

    async def _write(self, data: bytes, more: bool = True) -> None:
        self._last_write = self._clock()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _keep_alive(self, interval: int) -> None:
        while interval > 0:
            silence = 0 if self._last_write is None else self._clock() - self._last_write
            await (self._write(b":\n\n") if silence >= interval else asyncio.sleep(interval - silence))


async def _unless_hung_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """With the body read, the only message left to receive is that the client has gone."""
    working, listening = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
    finally:
        listening.cancel()
        working.cancel()
    if working.done():
        working.result()
