"""What every dialect makes of a body, and how that is run."""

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
    """Making one checks the body, renders and tokenizes, so it is done off the event loop.

    The methods give a stream's events. They are called for an unstreamed answer too, and `whole` after them.
    """

    outputs: Sequence[OutputProcessor]  # one for each choice
    stream_terminator = b""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        translate(body)
        self.input_processor, self.model, self.created = input_processor, model, int(time.time())
        self.is_streaming: bool = body.get("stream", bool, default=False)
        self.slot: int = max(-1, body.get("id_slot", int, default=-1))  # by which the slot actions will know it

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
        """The event that ends a stream that has gone wrong."""
        return {"error": error}

    def encode_event(self, event: Json) -> bytes:
        return b"data: %b\n\n" % encode(event)

    @property
    def replies(self) -> list[Reply]:
        return [output.reply for output in self.outputs if output.reply]

    async def run(self, emit: Callable[[list[Json]], Awaitable[None]] | None = None) -> None:
        """A refusal comes before the first `emit`, and that before any waiting. Cancelling this stops the work."""

        async def pass_on(events: Iterable[Json]) -> None:
            events = list(events)
            if emit:
                await emit(events)

        async def follow(index: int, items: AsyncDeltas) -> None:
            async for item in items:
                await pass_on(
                    self.delta_events(index, item) if isinstance(item, Delta) else self.progress_events(index, item)
                )

        for output in self.outputs if self.slot >= 0 else ():
            output.request = dataclasses.replace(output.request, slot=self.slot)
        with contextlib.ExitStack() as stack:
            engine = self.input_processor.engine
            running: list[AsyncDeltas] = []
            for output in self.outputs:
                if running:
                    output.request = dataclasses.replace(output.request, is_further_choice=True)
                    await asyncio.sleep(0)  # submitting takes time in proportion to the prompt
                running.append(stack.enter_context(AsyncDeltas(engine, output, progress=True)))
            await pass_on(self.start_events())
            await asyncio.gather(*(follow(*each) for each in enumerate(running)))
        await pass_on(self.end_events())


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
