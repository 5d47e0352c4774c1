"""The base class of the handlers that generate."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence

from jinfer.engine.request import PrefillEvent
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, OutputProcessor, Reply
from jinfer.frontend.streaming import AsyncDeltas
from jinfer.serving.protocols.compatibility import translate
from jinfer.serving.protocols.fields import Fields, Json, encode


class ProtocolHandler:
    """Serves one request of one API: parses its body, submits it, and turns the engine's deltas into events.

    The constructor renders and tokenizes, so it is called off the event loop. `run` calls the `*_events` methods
    whether or not the response is streamed, and `full_response` can be called after it.
    """

    outputs: Sequence[OutputProcessor]  # one for each choice
    stream_terminator = b""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        translate(body)
        self.input_processor = input_processor
        self.model = model
        self.created = int(time.time())
        self.is_streaming: bool = body.get("stream", bool, default=False)
        self.slot: int = max(-1, body.get("id_slot", int, default=-1))  # the slot actions find the request by it

    def start_events(self) -> Iterable[Json]:
        return ()

    def progress_events(self, index: int, event: PrefillEvent) -> Iterable[Json]:
        return ()

    def delta_events(self, index: int, delta: Delta) -> Iterable[Json]:
        raise NotImplementedError

    def end_events(self) -> Iterable[Json]:
        return ()

    def full_response(self) -> Json | list[Json]:
        raise NotImplementedError

    def error_event(self, error: Json) -> Json:
        """Gives the event that ends a failed stream."""
        return {"error": error}

    def encode_event(self, event: Json) -> bytes:
        return b"data: %b\n\n" % encode(event)

    @property
    def replies(self) -> list[Reply]:
        return [output.reply for output in self.outputs if output.reply]

    async def run(self, emit: Callable[[list[Json]], Awaitable[None]] | None = None) -> None:
        """Generates all choices, and passes their events to `emit`. Cancelling it aborts the request.

        If the engine refuses the request, that is raised before the first `emit`, which comes before any wait in the
        queue.
        """

        async def send(events: Iterable[Json]) -> None:
            events = list(events)  # making them updates the handler's state, so it is done without `emit` too
            if emit:
                await emit(events)

        async def follow(index: int, stream: AsyncDeltas) -> None:
            async for item in stream:
                if isinstance(item, Delta):
                    await send(self.delta_events(index, item))
                else:
                    await send(self.progress_events(index, item))

        if self.slot >= 0:
            for output in self.outputs:
                output.request = dataclasses.replace(output.request, slot=self.slot)
        with contextlib.ExitStack() as stack:
            engine = self.input_processor.engine
            streams: list[AsyncDeltas] = []
            for output in self.outputs:
                if streams:
                    output.request = dataclasses.replace(output.request, is_further_choice=True)
                    await asyncio.sleep(0)  # submitting takes time in proportion to the prompt
                streams.append(stack.enter_context(AsyncDeltas(engine, output, progress=True)))
            await send(self.start_events())
            await asyncio.gather(*(follow(index, stream) for index, stream in enumerate(streams)))
        await send(self.end_events())


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
