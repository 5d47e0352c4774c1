"""The engine as a library."""

import dataclasses
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import jax
import numpy as np

from jinfer.engine.engine import Engine
from jinfer.errors import JinferError
from jinfer.frontend.input_processor import InputProcessor, as_token_ids
from jinfer.frontend.output_processor import Delta, OutputProcessor, Reply
from jinfer.frontend.scoring import logit_rows
from jinfer.frontend.streaming import deltas
from jinfer.options.chat import ChatOptions
from jinfer.options.declare import refuse_unknown
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.settings import Settings
from jinfer.text.chat import Chat, Constraint

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

GROUPS = ModelOptions, EngineOptions, DraftOptions, DeviceOptions, ChatOptions, Sampling
CHAT_KEYWORDS = {field.name for field in dataclasses.fields(Chat)} - {"messages", "constraint"}


class LLM:
    """A running model. `model` is a GGUF file, a folder or a hub name, and the keywords are the long flags.

    Sampling and chat options given here are the defaults of every call. Calls from several threads share steps.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        refuse_unknown(options, GROUPS)
        settings = Settings({**options, "model": model})
        engine = settings.start_engine()
        self._close = weakref.finalize(self, engine.close)
        self.plan = engine.plan
        self._tokenizer = engine.model.tokenizer
        self._processor: InputProcessor | None = settings.input_processor_for(engine, opens_files=True)

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """Generates a conversation's next turn. The options are those of sampling, tools, thinking and constraints.

        A part {"type": "image", "image": ...} holds a path, a file's bytes, a PIL image or a data: URL.
        """
        return self._finish([self._prepare_chat(messages, options)])[0]

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Reply: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Reply]: ...
    def generate(self, prompt: Any, **options: Any) -> Reply | list[Reply]:
        """Continues text or token ids. A list of prompts runs as a batch and gives a list."""
        if _is_list_of(prompt, Iterable) or (isinstance(prompt, np.ndarray | jax.Array) and prompt.ndim == 2):
            return self._finish(self._prepare_prompts(prompt, options))
        return self._finish(self._prepare_prompts([prompt], options))[0]

    def stream(self, prompt: Prompt | Messages, **options: Any) -> Iterator[Delta]:
        """Does what `chat` or `generate` does, delta by delta. Dropping the iterator stops the work."""
        options = {name: value for name, value in options.items() if value is not None or name not in CHAT_KEYWORDS}
        if _is_list_of(prompt, Mapping) or options.keys() & CHAT_KEYWORDS:
            return self._run([self._prepare_chat(prompt, options)])
        return self._run(self._prepare_prompts([prompt], options))

    def logits(self, token_ids: Sequence[int]) -> jax.Array:
        """Returns float32 [tokens, vocabulary], in which row i predicts the token after token i."""
        return jax.device_put(np.concatenate(list(logit_rows(self._engine, as_token_ids(token_ids)))))

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """Returns the token ids of `text`.

        `add_special` adds what the model wants around a prompt, and `parse_special` reads control tokens in `text`.
        """
        return self._tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, token_ids: Sequence[int], *, special: bool = True) -> str:
        """Returns the text of token ids. Control tokens are written out, unless `special` is false."""
        return self._tokenizer.decode(as_token_ids(token_ids), special=special)

    @property
    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def sleep(self) -> None:
        """Gives the model's memory back to the system, until `wake` or the next call that computes."""
        self._engine.sleep()

    def wake(self) -> None:
        """Returns once the model is in memory, by the same plan as before."""
        self._engine.wake()

    def close(self) -> None:
        """Stops the engine and frees its memory."""
        self._close()
        self._processor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _input_processor(self) -> InputProcessor:
        if self._processor is None:
            raise JinferError("the model has been closed")
        return self._processor

    @property
    def _engine(self) -> Engine:
        return self._input_processor.engine

    def _read_options(self, options: dict[str, Any]) -> tuple[Sampling, Constraint | None]:
        constraint = Constraint.of(options.pop("json_schema", None), options.pop("grammar", None))
        refuse_unknown(options, [Sampling])
        return self._input_processor.sampling.take(options), constraint

    def _prepare_chat(self, messages: Any, options: dict[str, Any]) -> OutputProcessor:
        fields = {name: options.pop(name) for name in CHAT_KEYWORDS & options.keys()}
        sampling, constraint = self._read_options(options)
        with self._input_processor.request_scope(sampling.cache_salt):
            return self._input_processor.chat(Chat(messages, constraint=constraint, **fields), sampling)

    def _prepare_prompts(self, prompts: Iterable[Any], options: dict[str, Any]) -> list[OutputProcessor]:
        sampling, constraint = self._read_options(options)
        return [self._input_processor.completion(prompt, sampling, constraint) for prompt in prompts]

    def _run(self, processors: Sequence[OutputProcessor]) -> Iterator[Delta]:
        yield from deltas(self._engine, processors)  # as a generator, this keeps `self` alive

    def _finish(self, processors: Sequence[OutputProcessor]) -> list[Reply]:
        for _ in self._run(processors):
            pass
        return [processor.reply for processor in processors if processor.reply]


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind) and _has_length(value[0])


def _has_length(value: object) -> bool:
    """Returns False for an array's single element, which only claims to be iterable."""
    return getattr(value, "ndim", 1) > 0
