"""The engine as a library."""

import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import jax
import numpy as np

from jinfer.engine.engine import Engine
from jinfer.engine.events import deltas
from jinfer.engine.loading import start_engine, suggested_sampling
from jinfer.engine.reply import Delta, Reply, ReplyBuilder
from jinfer.engine.request import Request
from jinfer.engine.scoring import logit_rows
from jinfer.errors import JinferError, RequestError
from jinfer.options.chat import ChatOptions
from jinfer.options.declare import refuse_unknown
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.text.files import read_text
from jinfer.text.reasoning import ReasoningSplitter
from jinfer.text.template import ChatTemplate

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class LLM:
    """A running model. `model` is a GGUF file, a folder or a hub name, and the keywords are the long flags.

    Sampling options given here are the defaults of every call. Calls from several threads share the same steps.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        refuse_unknown(options, [ModelOptions, EngineOptions, ChatOptions, Sampling])
        model_options, engine_options = ModelOptions().take({**options, "model": model}), EngineOptions().take(options)
        template_file = ChatOptions().take(options).chat_template_file
        template = read_text(template_file) if template_file else None
        Sampling().take(dict(options))  # a bad value is refused before any download

        engine = start_engine(model_options, engine_options)
        self._open: Engine | None = engine
        self._close = weakref.finalize(self, engine.close)
        self.plan, self._tokenizer = engine.plan, engine.model.tokenizer
        self._template = ChatTemplate.of(engine.model.header, self._tokenizer, template)
        self._sampling = suggested_sampling(engine.model.header).take(options)

    def chat(
        self, messages: Messages, *, chat_template_kwargs: Mapping[str, Any] | None = None, **sampling: Any
    ) -> Reply:
        """The next turn of a conversation."""
        return self._finish([self._for_chat(messages, chat_template_kwargs, self._with(sampling))])[0]

    @overload
    def generate(self, prompt: Prompt, **sampling: Any) -> Reply: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **sampling: Any) -> list[Reply]: ...
    def generate(self, prompt: Any, **sampling: Any) -> Reply | list[Reply]:
        """Continues text or token ids. A list of prompts runs as a batch and gives a list."""
        settings = self._with(sampling)
        if _is_list_of(prompt, Iterable) or (isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim == 2):
            return self._finish([self._for_prompt(each, settings) for each in prompt])
        return self._finish([self._for_prompt(prompt, settings)])[0]

    def stream(
        self, prompt: Prompt | Messages, *, chat_template_kwargs: Mapping[str, Any] | None = None, **sampling: Any
    ) -> Iterator[Delta]:
        """`chat` or `generate`, delta by delta. Dropping the iterator stops the work."""
        settings = self._with(sampling)
        if _is_list_of(prompt, Mapping) or chat_template_kwargs:
            return self._run([self._for_chat(prompt, chat_template_kwargs, settings)])
        return self._run([self._for_prompt(prompt, settings)])

    def logits(self, token_ids: Sequence[int]) -> jax.Array:
        """float32 [tokens, vocabulary]: row i predicts the token after token i."""
        return jax.device_put(np.concatenate(list(logit_rows(self._engine, _token_ids(token_ids)))))

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds what the model wants around a prompt; `parse_special` reads control tokens in `text`."""
        return self._tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, token_ids: Sequence[int], *, special: bool = True) -> str:
        """Control tokens are written out, unless `special` is false."""
        return self._tokenizer.decode(_token_ids(token_ids), special=special)

    def close(self) -> None:
        """Stops the engine and frees its memory."""
        self._close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise JinferError("the model has been closed")
        return self._open

    def _with(self, sampling: dict[str, Any]) -> Sampling:
        refuse_unknown(sampling, [Sampling])
        return self._sampling.take(sampling)

    def _for_chat(self, messages: Any, variables: Mapping[str, Any] | None, sampling: Sampling) -> ReplyBuilder:
        variables = variables or {}
        if not isinstance(variables, Mapping) or not all(isinstance(k, str) and k != "messages" for k in variables):
            raise RequestError("chat_template_kwargs must map the names of variables, other than messages, to values")
        text = self._template.render(messages, **variables)
        return self._for_prompt(text, sampling, ReasoningSplitter(text))

    def _for_prompt(self, prompt: Any, sampling: Sampling, splitter: ReasoningSplitter | None = None) -> ReplyBuilder:
        tokens = self.tokenize(prompt, add_special=True) if isinstance(prompt, str) else _token_ids(prompt)
        request = Request(tuple(tokens), sampling)
        self._engine.check(request)
        return ReplyBuilder(request, self._tokenizer, splitter)

    def _run(self, builders: Sequence[ReplyBuilder]) -> Iterator[Delta]:
        yield from deltas(self._engine, builders)  # as a generator, this keeps `self` alive

    def _finish(self, builders: Sequence[ReplyBuilder]) -> list[Reply]:
        for _ in self._run(builders):
            pass
        return [builder.reply for builder in builders if builder.reply]


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind) and _has_length(value[0])


def _has_length(value: object) -> bool:
    """False for an array's single element, which only claims to be iterable."""
    return getattr(value, "ndim", 1) > 0


def _token_ids(value: Any) -> list[int]:
    try:
        if isinstance(value, str | bytes | Mapping):
            raise TypeError
        return [operator.index(token) for token in (np.asarray(value) if isinstance(value, jax.Array) else value)]
    except TypeError:
        raise RequestError(f"expected a list of token ids, not {value!r:.80}") from None
