"""Turns a conversation or a prompt into an engine request, for the library and for every server."""

import contextlib
import copy
import itertools
import operator
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jinfer.engine.engine import Engine
from jinfer.engine.request import Request
from jinfer.errors import RequestError
from jinfer.frontend.output_processor import OutputProcessor
from jinfer.kv_cache.scopes import NO_OWNER
from jinfer.multimodal.cache import ImageCache
from jinfer.multimodal.reading import InputImage
from jinfer.multimodal.tiles import PlacedTile
from jinfer.options.chat import ChatOptions
from jinfer.options.sampling import Sampling
from jinfer.text.chat import Chat, Constraint
from jinfer.text.grammar.compiler import GrammarCompiler
from jinfer.text.messages import pdf
from jinfer.text.messages.normalize import IMAGE, image_parts, read_messages, with_notes
from jinfer.text.messages.parts import left_out, source_of
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.templates.images import tokenize_with_images
from jinfer.text.templates.template import TOOL_USE_KEY, ChatTemplate, read_template
from jinfer.text.tokenizer import Tokenizer
from jinfer.text.tokenizer.escaping import unescape
from jinfer.text.tool_parsers import select_tool_parser
from jinfer.text.turn import Turn, completion_grammar, make_grammar, make_turn

MAX_IMAGES = 1000  # in one conversation

T = TypeVar("T")


class _Renderer(NamedTuple):
    """A chat template, with the tool parser and the grammar compiler that go with it."""

    template: ChatTemplate
    tool_parser: ToolParser
    compiler: GrammarCompiler

    @classmethod
    def of(cls, template: ChatTemplate, tokenizer: Tokenizer) -> "_Renderer":
        tool_parser = select_tool_parser(template.source)
        return cls(template, tool_parser, GrammarCompiler(tokenizer, tool_parser))


class InputProcessor:
    """Applies the chat template, tokenizes, preprocesses images and compiles any grammar.

    Threads can share it. All this takes time, so an event loop calls it through a thread.

    Only one that `opens_files` takes a path for an image, and no server's does.

    An image that cannot be used becomes a note, since a client may be unable to take it out of its history. With
    `refuses_images` it is an error instead.
    """

    def __init__(self, engine: Engine, options: ChatOptions, sampling: Sampling, *, opens_files: bool = False) -> None:
        self.engine = engine
        self.options = options
        self.sampling = sampling
        self.tokenizer = engine.model.tokenizer
        self.owner = NO_OWNER
        self._opens_files = opens_files
        self.refuses_images = opens_files
        self._placeholder = engine.image_cache.placeholder if engine.image_cache else ""
        self.template = ChatTemplate.of(engine.model.header, self.tokenizer, read_template(options), self._placeholder)
        self._renderer = _Renderer.of(self.template, self.tokenizer)
        self._tool_use_renderer = self._read_tool_use_template()

    def for_owner(self, owner: str) -> "InputProcessor":
        """Gives a copy whose requests share cached tokens only with those of the same owner."""
        input_processor = copy.copy(self)
        input_processor.owner = owner
        return input_processor

    def request_scope(self, cache_salt: object) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which to parse and prepare one request, whose PDFs are then cached as its images are.

        Protocols read attachments before the sampling options are checked, so the salt is taken as the client gave it.
        """
        if not isinstance(cache_salt, str):
            cache_salt = self.sampling.cache_salt
        return pdf.one_request(self._cache_scope(cache_salt))

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if self.engine.image_cache else ["text"]

    def render(self, chat: Chat) -> str:
        """Returns the prompt's text, with one placeholder for each image."""
        chat, _ = self._open_images(chat)
        turn, _ = self._turn(chat)
        return unescape(turn.prompt).replace(IMAGE, self._placeholder)

    def count(self, chat: Chat) -> int:
        """Counts the prompt's tokens, without decoding any image."""
        chat, images = self._open_images(chat)
        turn, _ = self._turn(chat)
        tokens, _ = self._tokenize(turn.prompt, images)
        return len(tokens)

    def chat(self, chat: Chat, sampling: Sampling) -> OutputProcessor:
        return self.choices(chat, [sampling])[0]

    def choices(self, chat: Chat, samplings: Sequence[Sampling]) -> list[OutputProcessor]:
        """Prepares several replies to one conversation. Images are decoded last, once nothing else can refuse it."""
        chat, images = self._open_images(chat)
        turn, compiler = self._turn(chat)
        tokens, starts = self._tokenize(turn.prompt, images)
        requests = [replace(self._request(tokens, each), grammar=make_grammar(turn, compiler)) for each in samplings]
        scope = self._cache_scope(samplings[0].cache_salt)
        chat, tiles = self._for_each_image(chat, lambda index, _: self._image_cache.tiles(images[index], scope))
        if len(tiles) < len(images):  # one could not be decoded, and its note changes the prompt
            return self.choices(chat, samplings)
        placed = tuple(map(PlacedTile, starts, itertools.chain(*tiles)))
        return [OutputProcessor(replace(each, images=placed), self.tokenizer, turn.reply_format) for each in requests]

    def completion(
        self, prompt: Any, sampling: Sampling, constraint: Constraint | None = None, images: tuple[PlacedTile, ...] = ()
    ) -> OutputProcessor:
        """Prepares a raw completion of text or token ids. Nothing in its reply is parsed."""
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode_packed(prompt, add_special=True)
        tokens = prompt if isinstance(prompt, array) and prompt.typecode == "I" else as_token_ids(prompt)
        request = self._request(tokens, sampling)
        grammar = completion_grammar(constraint, self._renderer.compiler) if constraint else None
        return OutputProcessor(replace(request, grammar=grammar, images=images), self.tokenizer, ReplyFormat("answer"))

    def with_images(
        self, texts: Sequence[str], sources: Sequence[object], sampling: Sampling
    ) -> tuple[Sequence[int], tuple[PlacedTile, ...]]:
        """Returns the tokens and the tiles of a raw prompt, which has an image between each text and the next."""
        image_cache = self._image_cache
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"the prompt has more images than the limit of {MAX_IMAGES:,}")
        images = [InputImage(each, f"image {i}", opens_files=self._opens_files) for i, each in enumerate(sources, 1)]
        tokens, starts = self._tokenize(self.template.framed_image.join(texts), images)
        self._request(tokens, self.sampling)  # a prompt that is too long is refused before an image is decoded
        tiles = [image_cache.tiles(image, self._cache_scope(sampling.cache_salt)) for image in images]
        return tokens, tuple(map(PlacedTile, starts, itertools.chain(*tiles)))

    def _cache_scope(self, cache_salt: str | None) -> tuple[str, str | None]:
        return self.owner, cache_salt or None

    @property
    def _image_cache(self) -> ImageCache:
        if not self.engine.image_cache:
            raise RequestError(
                "image input is not supported, since no projector is loaded; name the model's with mmproj (--mmproj)"
            )
        return self.engine.image_cache

    def _read_tool_use_template(self) -> _Renderer | None:
        """Reads the file's template for conversations with tools, unless the user has replaced the file's templates."""
        header = self.engine.model.header
        source = header.get(TOOL_USE_KEY, str, "")
        if not source or self.template.source != header.get("tokenizer.chat_template", str, ""):
            return None
        return _Renderer.of(ChatTemplate.of(header, self.tokenizer, source, self._placeholder), self.tokenizer)

    def _turn(self, chat: Chat) -> tuple[Turn, GrammarCompiler]:
        def render_with(renderer: _Renderer) -> tuple[Turn, GrammarCompiler]:
            return make_turn(chat, self.options, renderer.template, renderer.tool_parser), renderer.compiler

        if self._tool_use_renderer and chat.tools:
            # Such templates fail on some valid tools, and the other one then gets the tools described in its prompt.
            with contextlib.suppress(RequestError):
                return render_with(self._tool_use_renderer)
        return render_with(self._renderer)

    def _open_images(self, chat: Chat) -> tuple[Chat, list[InputImage]]:
        """Reads the header of each image, and returns the conversation without those that cannot be used."""

        def opened(index: int, source: object) -> InputImage:
            image_cache = self._image_cache
            if index >= MAX_IMAGES:
                raise RequestError(f"the conversation has more images than the limit of {MAX_IMAGES:,}")
            image = InputImage(source, f"image {index + 1}", opens_files=self._opens_files)
            image_cache.prompt_replacement(image)  # which refuses a shape that the projector cannot take
            return image

        messages = read_messages(chat.messages, self.template.quoted_words)
        return self._for_each_image(replace(chat, messages=messages), opened)

    def _for_each_image(self, chat: Chat, work: Callable[[int, object], T]) -> tuple[Chat, list[T]]:
        """Calls `work` with each image's index and source. Where it fails, a note takes the image's place."""
        results = []
        notes = {}
        for index, part in enumerate(image_parts(chat.messages)):
            try:
                results.append(work(index, source_of(part)))
            except RequestError as error:
                if self.refuses_images:
                    raise
                notes[id(part)] = left_out("an image", str(error))
        return replace(chat, messages=with_notes(chat.messages, notes)), results

    def _tokenize(self, prompt: str, images: Sequence[InputImage]) -> tuple[Sequence[int], list[int]]:
        """Returns the prompt's tokens, and the position at which each tile starts."""
        image_cache = self.engine.image_cache
        if not image_cache:
            return self.tokenizer.encode_packed(prompt, add_special=True), []
        replacements = [image_cache.prompt_replacement(image) for image in images]
        return tokenize_with_images(prompt, replacements, self._placeholder, self.tokenizer)

    def _request(self, tokens: Sequence[int], sampling: Sampling) -> Request:
        self.engine.check_length(len(tokens))  # before millions of ids are copied
        request = Request(tuple(tokens), sampling, owner=self.owner)
        self.engine.check(request)
        return request


def as_token_ids(value: Any) -> list[int]:
    try:
        if isinstance(value, str | bytes | Mapping):
            raise TypeError
        tokens = np.asarray(value) if isinstance(value, jax.Array) else value
        return [operator.index(token) for token in tokens]
    except TypeError:
        raise RequestError(f"expected a list of token ids, not {value!r:.80}") from None
