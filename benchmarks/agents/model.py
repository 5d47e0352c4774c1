"""A tiny hybrid model that says what a script says. The engine, the prefix cache and the grammars are the real ones."""

import collections
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jinfer.engine.engine import Engine
from jinfer.errors import RequestError
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import OutputProcessor
from jinfer.hub.convert import convert
from jinfer.loading import start_engine
from jinfer.options.chat import ChatOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.text.chat import Chat
from jinfer.text.grammar.compiler import bitmask
from jinfer.text.grammar.state import GrammarState
from tests import tiny, tiny_vision
from tests.lengths import longer

CONTEXT = 262144  # a token is about one byte
THINKING = "I should look at what is here, one step at a time, and then tell the user about it.\n</think>\n\n"
ANSWER = "The notes say that the tests must be fixed."


def start_tiny_engine(folder: Path) -> Engine:
    """Starts a hybrid with one small attention head, so that an agent's long prompt takes seconds."""
    attention = {"num_attention_heads": 1, "num_key_value_heads": 1}
    convert(tiny.write_checkpoint(folder / "text", "qwen35", **attention), folder / "text.gguf", "q8_0")
    path = tiny_vision.with_markers(folder / "text.gguf", folder / "model.gguf")
    _, projector = tiny_vision.files_in(folder)()
    model = ModelOptions(model=str(path), threads=1).take({"override_kv": longer(path, CONTEXT)})
    return start_engine(model, EngineOptions(ctx_size=CONTEXT, mmproj=str(projector)), DraftOptions(spec_type=()))


def call(name: str, /, **arguments: Any) -> str:
    """Writes a tool call as Qwen3.5 does."""
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in arguments.items():
        lines += [f"<parameter={key}>", value if isinstance(value, str) else json.dumps(value), "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])


class ScriptedGrammar:
    """Allows only the script's next token, and fails where the request's own grammar forbids that."""

    def __init__(self, tokens: Sequence[int], vocab_size: int, grammar: GrammarState | None) -> None:
        self._tokens = collections.deque(tokens)
        self._vocab_size = vocab_size
        self._grammar = grammar

    def allowed(self, drafts: Sequence[int] = ()) -> list[np.ndarray | None]:
        token = self._tokens[0]
        permitted = self._grammar.allowed()[0] if self._grammar else None
        if permitted is not None and not int(permitted[token // 32]) >> token % 32 & 1:
            raise RequestError(f"the grammar forbids the last {len(self._tokens)} tokens of the script")
        return [bitmask(self._vocab_size, [token], allowed=True)]

    def accept(self, token: int) -> None:
        self._tokens.popleft()
        if self._grammar:
            self._grammar.accept(token)


@dataclass(frozen=True)
class Turn:
    chat: Chat
    builder: OutputProcessor
    tokens: Sequence[int]  # of the prompt and the reply


class ScriptedPrompter(InputProcessor):
    """Answers each request that has tools with the next of `replies`. Those without, as for a title, are no turns."""

    def __init__(self, engine: Engine, options: Mapping[str, Any]) -> None:
        super().__init__(engine, ChatOptions().take(dict(options)), Sampling())
        self.replies = collections.deque[str]()
        self.turns: list[Turn] = []

    @property
    def has_said_all(self) -> bool:
        return not self.replies and all(turn.builder.reply for turn in self.turns)

    def choices(self, chat: Chat, samplings: Sequence[Sampling]) -> list[OutputProcessor]:
        (builder,) = super().choices(chat, samplings)
        request = builder.request
        text = self.replies.popleft() if chat.tools and self.replies else ANSWER
        if self.tokenizer.decode(request.prompt[-16:]).rstrip().endswith("<think>"):
            text = THINKING + text
        reply = [*self.tokenizer.encode(text), tiny.IM_END]
        builder.request = replace(request, grammar=ScriptedGrammar(reply, self.tokenizer.vocab_size, request.grammar))
        if chat.tools:
            self.turns.append(Turn(chat, builder, [*request.prompt, *reply]))
        return [builder]
