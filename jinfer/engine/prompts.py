"""From a conversation or a prompt to a request, for the library and for every server."""

import copy
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jinfer.cache.scopes import NO_OWNER
from jinfer.engine.engine import Engine
from jinfer.engine.reply import ReplyBuilder
from jinfer.engine.request import Request
from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.pictures.album import Album
from jinfer.pictures.reading import Picture
from jinfer.pictures.views import Placed
from jinfer.text.chat import Chat, Constraint
from jinfer.text.escaping import unescape
from jinfer.text.forms import form_of
from jinfer.text.grammars import Grammars
from jinfer.text.messages import PICTURE, check_messages, picture_parts, with_notes
from jinfer.text.parser import Syntax
from jinfer.text.parts import left_out, source_of
from jinfer.text.pictures import lay_out
from jinfer.text.template import ChatTemplate, read_template
from jinfer.text.turn import Turn, completion_guide, make_guide, make_turn

MAX_PICTURES = 1000  # in one conversation

T = TypeVar("T")


class Prompter:
    """Threads can share it. Rendering, decoding and compiling take time, so an event loop calls it through a thread.

    Only one that `opens_files` takes a path for a picture, and no server's does.

    A picture that cannot be used becomes a note, since a client may be unable to take it out of its history. With
    `refuses_pictures` it is an error instead.
    """

    def __init__(self, engine: Engine, options: ChatOptions, sampling: Sampling, *, opens_files: bool = False) -> None:
        self.engine, self.options, self.sampling = engine, options, sampling
        self.tokenizer = engine.model.tokenizer
        self.owner = NO_OWNER
        self._opens_files = opens_files
        self.refuses_pictures = opens_files
        self._placeholder = engine.album.placeholder if engine.album else ""
        source = read_template(options.chat_template_file) if options.chat_template_file else None
        self.template = ChatTemplate.of(engine.model.header, self.tokenizer, source, self._placeholder)
        self.form = form_of(self.template.source)
        self._grammars = Grammars(self.tokenizer, self.form)

    def for_owner(self, owner: str) -> "Prompter":
        """Gives a copy whose requests share cached tokens only with those of the same owner."""
        prompter = copy.copy(self)
        prompter.owner = owner
        return prompter

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if self.engine.album else ["text"]

    def render(self, chat: Chat) -> str:
        """With one placeholder for each picture."""
        turn = self._turn(self._open_pictures(chat)[0])
        return unescape(turn.prompt).replace(PICTURE, self._placeholder)

    def count(self, chat: Chat) -> int:
        """The prompt's tokens. No picture is decoded for it."""
        chat, pictures = self._open_pictures(chat)
        return len(self._tokens(self._turn(chat), pictures)[0])

    def chat(self, chat: Chat, sampling: Sampling) -> ReplyBuilder:
        return self.choices(chat, [sampling])[0]

    def choices(self, chat: Chat, samplings: Sequence[Sampling]) -> list[ReplyBuilder]:
        """Several replies to one conversation. Whatever else can refuse it comes before a picture is decoded."""
        chat, pictures = self._open_pictures(chat)
        turn = self._turn(chat)
        tokens, starts = self._tokens(turn, pictures)
        requests = [replace(self._request(tokens, each), guide=make_guide(turn, self._grammars)) for each in samplings]
        chat, views = self._for_each_picture(chat, lambda index, _: self._album.views(pictures[index]))
        if len(views) < len(pictures):  # one could not be decoded, and its note changes the prompt
            return self.choices(chat, samplings)
        placed = tuple(map(Placed, starts, itertools.chain(*views)))
        return [ReplyBuilder(replace(each, pictures=placed), self.tokenizer, turn.syntax) for each in requests]

    def completion(self, prompt: Any, sampling: Sampling, constraint: Constraint | None = None) -> ReplyBuilder:
        """`prompt` is text or token ids. Nothing in the reply is parsed."""
        tokens = self.tokenizer.encode(prompt, add_special=True) if isinstance(prompt, str) else as_token_ids(prompt)
        request = self._request(tokens, sampling)
        guide = completion_guide(constraint, self._grammars) if constraint else None
        return ReplyBuilder(replace(request, guide=guide), self.tokenizer, Syntax("answer"))

    @property
    def _album(self) -> Album:
        if not self.engine.album:
            raise RequestError(
                "image input is not supported, since no projector is loaded; name the model's with mmproj (--mmproj)"
            )
        return self.engine.album

    def _turn(self, chat: Chat) -> Turn:
        return make_turn(chat, self.options, self.template, self.form)

    def _open_pictures(self, chat: Chat) -> tuple[Chat, list[Picture]]:
        """Reads the header of each picture, and returns the conversation without those that cannot be used."""

        def opened(index: int, source: object) -> Picture:
            album = self._album
            if index >= MAX_PICTURES:
                raise RequestError(f"the conversation has more pictures than the limit of {MAX_PICTURES:,}")
            picture = Picture(source, f"picture {index + 1}", opens_files=self._opens_files)
            album.outline(picture)  # which refuses a shape that the projector cannot take
            return picture

        check_messages(chat.messages, self.template.quoted_words)
        return self._for_each_picture(chat, opened)

    def _for_each_picture(self, chat: Chat, work: Callable[[int, object], T]) -> tuple[Chat, list[T]]:
        """Calls `work` with each picture's index and source. Where it fails, a note takes the picture's place."""
        results = []
        notes = {}
        for index, part in enumerate(picture_parts(chat.messages)):
            try:
                results.append(work(index, source_of(part)))
            except RequestError as error:
                if self.refuses_pictures:
                    raise
                notes[id(part)] = left_out("a picture", str(error))
        return replace(chat, messages=with_notes(chat.messages, notes)), results

    def _tokens(self, turn: Turn, pictures: Sequence[Picture]) -> tuple[list[int], list[int]]:
        """The prompt, and where each view starts in it."""
        if not (album := self.engine.album):
            return self.tokenizer.encode(turn.prompt, add_special=True), []
        return lay_out(turn.prompt, list(map(album.outline, pictures)), self._placeholder, self.tokenizer)

    def _request(self, tokens: Sequence[int], sampling: Sampling) -> Request:
        request = Request(tuple(tokens), sampling, owner=self.owner)
        self.engine.check(request)
        return request


def as_token_ids(value: Any) -> list[int]:
    try:
        if isinstance(value, str | bytes | Mapping):
            raise TypeError
        return [operator.index(token) for token in (np.asarray(value) if isinstance(value, jax.Array) else value)]
    except TypeError:
        raise RequestError(f"expected a list of token ids, not {value!r:.80}") from None
