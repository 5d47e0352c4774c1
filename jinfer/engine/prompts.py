"""From a conversation or a prompt to a request, for the library and for every server."""

import operator
from collections.abc import Mapping
from dataclasses import replace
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
from jinfer.text.forms import form_of
from jinfer.text.grammars import Grammars
from jinfer.text.parser import Syntax
from jinfer.text.template import ChatTemplate, read_template
from jinfer.text.turn import completion_guide, make_guide, make_turn


class Prompter:
    """Threads can share it. Rendering and compiling take time, so an event loop calls it through a thread."""

    def __init__(self, engine: Engine, options: ChatOptions, sampling: Sampling) -> None:
        self.engine, self.options, self.sampling = engine, options, sampling
        self.tokenizer = engine.model.tokenizer
        source = read_template(options.chat_template_file) if options.chat_template_file else None
        self.template = ChatTemplate.of(engine.model.header, self.tokenizer, source)
        self.form = form_of(self.template.source)
        self._grammars = Grammars(self.tokenizer, self.form)

    def render(self, chat: Chat) -> str:
        return make_turn(chat, self.options, self.template, self.form).prompt

    def chat(self, chat: Chat, sampling: Sampling) -> ReplyBuilder:
        turn = make_turn(chat, self.options, self.template, self.form)
        request = replace(self._request(turn.prompt, sampling), guide=make_guide(turn, self._grammars))
        return ReplyBuilder(request, self.tokenizer, turn.syntax)

    def completion(self, prompt: Any, sampling: Sampling, constraint: Constraint | None = None) -> ReplyBuilder:
        """`prompt` is text or token ids. Nothing in the reply is parsed."""
        request = self._request(prompt, sampling)
        guide = completion_guide(constraint, self._grammars) if constraint else None
        return ReplyBuilder(replace(request, guide=guide), self.tokenizer, Syntax("answer"))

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
