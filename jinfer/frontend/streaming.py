"""Streams the engine's events to the caller's thread, or to its event loop."""

import asyncio
import contextlib
import functools
import queue
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Self

from jinfer.engine.engine import Engine
from jinfer.engine.request import Event, PrefillEvent, TokenEvent
from jinfer.errors import JinferError
from jinfer.frontend.output_processor import Delta, OutputProcessor, Reply


def deltas(engine: Engine, processors: Sequence[OutputProcessor]) -> Iterator[Delta]:
    """Runs the requests together, and yields their deltas. Whatever ends the iteration cancels what is left."""
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
    open_sequences = {}

    def post(index: int, event: Event) -> None:
        events.put((index, event))

    try:
        for index, processor in enumerate(processors):
            open_sequences[index] = engine.submit(processor.request, functools.partial(post, index))
        while open_sequences:
            index, event = events.get()
            if index not in open_sequences:  # the engine ran on past a stop string
                continue
            if isinstance(event, JinferError):
                raise event
            if isinstance(event, TokenEvent):
                delta = processors[index].feed(event)
                if delta.finish_reason:
                    open_sequences.pop(index).cancelled = True
                yield delta
    finally:
        for sequence in open_sequences.values():
            sequence.cancelled = True


class AsyncDeltas:
    """Streams one request's deltas to an event loop. Making it submits the request, and raises if that is refused.

    Use it in a `with` block: leaving that, closing, or cancelling a wait stops the work.
    """

    def __init__(self, engine: Engine, processor: OutputProcessor, *, progress: bool = False) -> None:
        """With `progress`, the prompt's `PrefillEvent` events come before the deltas."""
        self._processor = processor
        self._wanted = (TokenEvent, JinferError, PrefillEvent) if progress else (TokenEvent, JinferError)
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._events: deque[Event] = deque()
        self._closed = False
        self._sequence = engine.submit(processor.request, self._post)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta | PrefillEvent:
        try:
            if self._events:
                await asyncio.sleep(0)  # or a backlog would hold the loop until all of it was sent
            while not (self._events or self._closed):
                self._arrived.clear()
                await self._arrived.wait()
        except asyncio.CancelledError:
            self.close()
            raise
        if self._closed:
            raise StopAsyncIteration
        event = self._events.popleft()
        if isinstance(event, PrefillEvent):
            return event
        if isinstance(event, JinferError):
            self.close()
            raise event
        assert isinstance(event, TokenEvent)
        delta = self._processor.feed(event)
        if delta.finish_reason:
            self.close()
        return delta

    async def reply(self) -> Reply:
        """Runs the request to its end, and returns the reply."""
        with self:
            async for _ in self:
                pass
        if self._processor.reply is None:
            raise JinferError("the request was cancelled")
        return self._processor.reply

    def close(self) -> None:
        self._sequence.cancelled = True
        self._closed = True
        self._arrived.set()

    def _post(self, event: Event) -> None:
        if isinstance(event, self._wanted):
            self._events.append(event)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._arrived.set)
