"""The base of Anthropic's Messages and OpenAI's Responses, which both send a reply as a series of content blocks."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta
from jinfer.options.sampling import Sampling
from jinfer.serving.protocols.base import ProtocolHandler
from jinfer.serving.protocols.fields import Fields, Json, encode
from jinfer.text.chat import Chat


@dataclass
class ContentBlock:
    kind: Literal["thinking", "text", "call"]
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ContentBlockHandler(ProtocolHandler):
    """Splits a reply into blocks. The `block_*_events` methods are always called for the last of `blocks`.

    The full response is made of the same blocks as the stream.
    """

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        body.reject_unsupported(n=(1,), n_cmpl=(1,))
        self.blocks: list[ContentBlock] = []

    def prepare(self, chat: Chat, sampling: Sampling) -> None:
        """Renders and tokenizes the request's one choice."""
        if (chat.reasoning_format or self.input_processor.options.reasoning_format) == "deepseek-legacy":
            chat = dataclasses.replace(chat, reasoning_format="deepseek")  # a token cannot be in two blocks
        self.outputs = [self.input_processor.chat(chat, sampling)]

    def block_start_events(self, block: ContentBlock) -> Iterable[Json]:
        raise NotImplementedError

    def block_delta_events(self, block: ContentBlock, piece: str) -> Iterable[Json]:
        raise NotImplementedError

    def block_stop_events(self, block: ContentBlock) -> Iterable[Json]:
        raise NotImplementedError

    def delta_events(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add(ContentBlock("thinking"), delta.reasoning)
        if delta.text:
            yield from self._add(ContentBlock("text"), delta.text)
        for call in delta.tool_calls:
            yield from self._add(ContentBlock("call", call.id, call.name), call.arguments)
        if delta.reply and self.blocks:
            yield from self.block_stop_events(self.blocks[-1])

    def encode_event(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))

    def _add(self, block: ContentBlock, piece: str) -> Iterator[Json]:
        """Appends a piece to the last block. `block` is started first if it is of another kind, or a new call."""
        if not self.blocks or block.kind != self.blocks[-1].kind or block.name is not None:
            if self.blocks:
                yield from self.block_stop_events(self.blocks[-1])
            self.blocks.append(block)
            yield from self.block_start_events(block)
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.block_delta_events(self.blocks[-1], piece)
