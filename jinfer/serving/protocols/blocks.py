"""What Anthropic's messages and OpenAI's responses have in common: a reply as blocks, one after another."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta
from jinfer.options.sampling import Sampling
from jinfer.serving.protocols.answer import ProtocolHandler
from jinfer.serving.protocols.fields import Fields, Json, encode
from jinfer.text.chat import Chat


@dataclass
class Block:
    kind: Literal["thinking", "text", "call"]
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks(ProtocolHandler):
    """The hooks concern the last of `blocks`. The whole answer is made of the same blocks as the stream."""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        body.refuse(n=(1,), n_cmpl=(1,))
        self.blocks: list[Block] = []

    def ask(self, chat: Chat, sampling: Sampling) -> None:
        if (chat.reasoning_format or self.input_processor.options.reasoning_format) == "deepseek-legacy":
            chat = dataclasses.replace(chat, reasoning_format="deepseek")  # a token cannot be in two blocks
        self.builders = [self.input_processor.chat(chat, sampling)]

    def opened(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def grown(self, block: Block, piece: str) -> Iterable[Json]:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def delta(self, index: int, delta: Delta) -> Iterator[Json]:
        if delta.reasoning:
            yield from self._add(Block("thinking"), delta.reasoning)
        if delta.text:
            yield from self._add(Block("text"), delta.text)
        for call in delta.tool_calls:
            yield from self._add(Block("call", call.id, call.name), call.arguments)
        if delta.reply and self.blocks:
            yield from self.closed(self.blocks[-1])

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))

    def _add(self, block: Block, piece: str) -> Iterator[Json]:
        if not self.blocks or block.kind != self.blocks[-1].kind or block.name is not None:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            self.blocks.append(block)
            yield from self.opened(block)
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.grown(self.blocks[-1], piece)
