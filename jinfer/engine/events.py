"""Reading the engine's events on the caller's thread."""

import functools
import queue
from collections.abc import Iterator, Sequence

from jinfer.engine.engine import Engine
from jinfer.engine.reply import Delta, ReplyBuilder
from jinfer.engine.request import Event, Progress
from jinfer.errors import JinferError


def deltas(engine: Engine, builders: Sequence[ReplyBuilder]) -> Iterator[Delta]:
    """Runs the builders' requests together, and feeds them. Whatever ends the iteration cancels what is left."""
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
    open_sequences = {}

    def post(index: int, event: Event) -> None:
        events.put((index, event))

    try:
        for index, builder in enumerate(builders):
            open_sequences[index] = engine.submit(builder.request, functools.partial(post, index))
        while open_sequences:
            index, event = events.get()
            if index not in open_sequences:  # the engine ran on past a stop string
                continue
            if isinstance(event, JinferError):
                raise event
            if isinstance(event, Progress):
                delta = builders[index].feed(event)
                if delta.finish_reason:
                    open_sequences.pop(index).cancelled = True
                yield delta
    finally:
        for sequence in open_sequences.values():
            sequence.cancelled = True
