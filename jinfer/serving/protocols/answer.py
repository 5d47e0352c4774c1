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
from jinfer.serving.protocols.fields import Fields, Json, encode
from jinfer.serving.protocols.foreign import translate


class ProtocolHandler:
    """Making one checks the body, renders and tokenizes, so it is done off the event loop.

    The methods give a stream's events. They are called for an unstreamed answer too, and `whole` after them.
    """

    builders: Sequence[OutputProcessor]  # one for each choice
    ending = b""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        translate(body)
        self.input_processor, self.model, self.created = input_processor, model, int(time.time())
        self.streams: bool = body.get("stream", bool, default=False)
        self.slot: int = max(-1, body.get("id_slot", int, default=-1))  # by which the slot actions will know it

    def opening(self) -> Iterable[Json]:
        return ()

    def progress(self, index: int, event: PrefillEvent) -> Iterable[Json]:
        return ()

    def delta(self, index: int, delta: Delta) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self) -> Iterable[Json]:
        return ()

    def whole(self) -> Json | list[Json]:
        raise NotImplementedError

    def failure(self, error: Json) -> Json:
        """The event that ends a stream that has gone wrong."""
        return {"error": error}

    def frame(self, event: Json) -> bytes:
        return b"data: %b\n\n" % encode(event)

    @property
    def replies(self) -> list[Reply]:
        return [builder.reply for builder in self.builders if builder.reply]

    async def run(self, emit: Callable[[list[Json]], Awaitable[None]] | None = None) -> None:
        """A refusal comes before the first `emit`, and that before any waiting. Cancelling this stops the work."""

        async def pass_on(events: Iterable[Json]) -> None:
            events = list(events)
            if emit:
                await emit(events)

        async def follow(index: int, items: AsyncDeltas) -> None:
            async for item in items:
                await pass_on(self.delta(index, item) if isinstance(item, Delta) else self.progress(index, item))

        for builder in self.builders if self.slot >= 0 else ():
            builder.request = dataclasses.replace(builder.request, slot=self.slot)
        with contextlib.ExitStack() as stack:
            engine = self.input_processor.engine
            running: list[AsyncDeltas] = []
            for builder in self.builders:
                if running:
                    builder.request = dataclasses.replace(builder.request, is_further_choice=True)
                    await asyncio.sleep(0)  # submitting takes time in proportion to the prompt
                running.append(stack.enter_context(AsyncDeltas(engine, builder, progress=True)))
            await pass_on(self.opening())
            await asyncio.gather(*(follow(*each) for each in enumerate(running)))
        await pass_on(self.closing())


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
