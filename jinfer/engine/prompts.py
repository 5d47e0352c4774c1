"""From a conversation or a prompt to a request, for the library and for every server."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jinfer.engine.engine import Engine
from jinfer.engine.reply import ReplyBuilder
from jinfer.engine.request import Request
from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.text.chat import Chat, Constraint
from jinfer.text.files import read_text
from jinfer.text.reasoning import ReasoningSplitter
from jinfer.text.template import ChatTemplate


class Prompter:
    """Threads can share it. Rendering and compiling take time, so an event loop calls it through a thread."""

    def __init__(self, engine: Engine, options: ChatOptions, sampling: Sampling) -> None:
        self.engine, self.options, self.sampling = engine, options, sampling
        self.tokenizer = engine.model.tokenizer
        source = read_text(options.chat_template_file) if options.chat_template_file else None
        self.template = ChatTemplate.of(engine.model.header, self.tokenizer, source)

    def render(self, chat: Chat) -> str:
        variables = self.options.take({"chat_template_kwargs": chat.chat_template_kwargs}).chat_template_kwargs
        return self.template.render(chat.messages, **variables or {})

    def chat(self, chat: Chat, sampling: Sampling) -> ReplyBuilder:
        text = self.render(chat)
        return ReplyBuilder(self._request(text, sampling), self.tokenizer, ReasoningSplitter(text))

    def completion(self, prompt: Any, sampling: Sampling, constraint: Constraint | None = None) -> ReplyBuilder:
        """`prompt` is text or token ids."""
        return ReplyBuilder(self._request(prompt, sampling), self.tokenizer)

    def _request(self, prompt: Any, sampling: Sampling) -> Request:
        tokens = self.tokenizer.encode(prompt, add_special=True) if isinstance(prompt, str) else as_token_ids(prompt)
        request = Request(tuple(tokens), sampling)
        self.engine.check(request)
        return request


def as_token_ids(value: Any) -> list[int]:
    try:
        if isinstance(value, str | bytes | Mapping):
            raise TypeError
        return [operator.index(token) for token in (np.asarray(value) if isinstance(value, jax.Array) else value)]
    except TypeError:
        raise RequestError(f"expected a list of token ids, not {value!r:.80}") from None
