"""Turns a conversation into a prompt with the model's chat template."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any, Self

from jinja2 import Template, TemplateSyntaxError
from jinja2.exceptions import SecurityError

from jinfer.errors import ModelError, RequestError
from jinfer.options.chat import ChatOptions
from jinfer.text.chat_format import REPLY_TAGS
from jinfer.text.files import read_text
from jinfer.text.messages.history import Message, joined_to_results, simplifications, without_late_system
from jinfer.text.messages.normalize import IMAGE, as_parts, is_from_agent, normalize
from jinfer.text.strings import map_strings
from jinfer.text.templates.sandbox import Refusal, compile_template, run_template
from jinfer.text.tokenizer import Tokenizer
from jinfer.text.tokenizer.escaping import Escaper, Join, Signer, without_escapes
from jinfer.weights.header import Header

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL_USE_KEY = "tokenizer.chat_template.tool_use"  # some files have a second template, for conversations with tools

# What a model's own template puts around its placeholder, for where a template writes no image.
_FRAMES = {"<|image_pad|>": "<|vision_start|>{}<|vision_end|>"}
# Matches the tags that a model writes within its own turn, for the models that have no ChatFormat.
_REPLY_TAG = re.compile("think|tool_?call", re.IGNORECASE)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_MESSAGE_KEYS = ("content", "reasoning_content", "name")

_QUESTION = {"role": "user", "content": "Hi"}
_CALL = {"id": "0" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "Hi", "parameters": {"properties": {}}}}
_TOOL_LOOP: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "Done"},
]


class _RefusedError(RequestError):
    """The template raised an error of its own."""


class ChatTemplate:
    """A Jinja chat template. It compiles on first use, so a model with a broken one can still complete raw text.

    `placeholder` is the token that the model's template writes for an image, if there is a projector. `special` has
    the spellings of the tokens that only the template may write.
    """

    def __init__(
        self,
        source: str,
        *,
        bos_token: str = "",
        eos_token: str = "",
        placeholder: str = "",
        special: Collection[str] = (),
    ) -> None:
        self.source = source
        self._placeholder = placeholder
        self._special = special
        self._signer = Signer(special)
        self.framed_image = _FRAMES.get(placeholder, "{}").format(IMAGE)
        self._escaper = Escaper(special)
        self._reply_escaper = Escaper(
            each for each in special if each not in REPLY_TAGS and not _REPLY_TAG.search(each)
        )
        self._defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        # Templates skip roles that they do not know, so a role beyond the usual ones must be named in the source.
        self.quoted_words = frozenset(re.findall(r"""['"](\w+)(?=['"])""", source))

    @classmethod
    def of(cls, header: Header, tokenizer: Tokenizer, source: str | None = None, placeholder: str = "") -> Self:
        """Returns the template in `source`, or else the file's, or else ChatML."""
        source = source or header.get("tokenizer.chat_template", str, "") or header.get(TOOL_USE_KEY, str, "")
        if source in ("", "chatml"):
            source = CHATML
        bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id], special=True)
        eos = "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id], special=True)
        special = tokenizer.special_spellings(source)
        return cls(source, bos_token=bos, eos_token=eos, placeholder=placeholder, special=special)

    def normalize(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return normalize(messages, self.quoted_words, self._part_separator)

    def escape(self, value: Any, role: str = "user") -> Any:
        """Escapes the special tokens in all strings of `value`. The assistant keeps its thinking and call tags."""
        return map_strings(self._reply_escaper if role == "assistant" else self._escaper, value)

    def render(
        self, messages: Sequence[Mapping[str, Any]], /, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """Returns the prompt for `messages`, with IMAGE in the place of each image's placeholder.

        The template also sees `variables`, such as `tools` and `enable_thinking`.
        """
        context = self._defaults | _dates() | variables | {"add_generation_prompt": add_generation_prompt}
        context = self._with_known_effort(context)
        conversation = self._with_system_in_place(self.normalize(messages), context)
        try:
            return self._render(conversation, context)
        except _RefusedError:
            for simpler in simplifications(conversation):
                with contextlib.suppress(_RefusedError):
                    return self._render(simpler, context)
            raise

    def _with_known_effort(self, context: dict[str, Any]) -> dict[str, Any]:
        """Replaces a reasoning effort that the template refuses with the nearest that it takes."""
        effort = context.get("reasoning_effort")
        if not isinstance(effort, str):
            return context
        for level in _by_nearness(effort):
            # Some templates have the second name for it.
            candidate = context | {"reasoning_effort": level, "reasoning_strength": level}
            if self._probe([_QUESTION], candidate) is not None:
                return candidate
        return context

    def _with_system_in_place(self, conversation: Sequence[Message], context: dict[str, Any]) -> Sequence[Message]:
        """Keeps a late system message where it is, so that the prompt before it stays cached."""
        conversation = self._with_whole_tool_loops(conversation, context)
        return conversation if self._takes_late_system else without_late_system(conversation)

    def _with_whole_tool_loops(self, conversation: Sequence[Message], context: dict[str, Any]) -> Sequence[Message]:
        """Adds what an agent inserts after a tool's result to that result, if a user message would rewrite the loop.

        Some templates drop all thinking before the last user message.
        """

        def is_inserted(message: Message) -> bool:
            return not self._takes_late_system if message["role"] == "system" else is_from_agent(message)

        joined = joined_to_results(conversation, is_inserted)
        if len(joined) == len(conversation):
            return conversation
        context = context | {"add_generation_prompt": False}
        before = self._probe(_TOOL_LOOP, context)
        after = self._probe([*_TOOL_LOOP, _QUESTION], context)
        only_appends = before is not None and after is not None and after.startswith(before)
        return conversation if only_appends else joined

    @cached_property
    def _takes_late_system(self) -> bool:
        turns = [_QUESTION, {"role": "assistant", "content": "plugh"}, {"role": "system", "content": "xyzzy"}]
        prompt = self._probe([*turns, _QUESTION], self._defaults) or ""
        return "xyzzy" in prompt.partition("plugh")[2]

    def _probe(self, conversation: Sequence[Message], context: dict[str, Any]) -> str | None:
        """Renders a small conversation to learn what the template does. It gives None if the template fails."""
        try:
            return self._render(conversation, context)
        except RequestError:
            return None

    def _render(self, conversation: Sequence[Message], context: dict[str, Any]) -> str:
        images = sum(message["content"].count(IMAGE) for message in conversation)
        # The template writes the images of every role, or else the user's, or else none.
        roles = frozenset(message["role"] for message in conversation if IMAGE in message["content"])
        for typed in dict.fromkeys([roles, roles & {"user"}]):
            if not typed:
                break
            with contextlib.suppress(RequestError):
                prompt = self._image_template._run(context | {"messages": self._template_messages(conversation, typed)})
                if prompt.count(IMAGE) == images:
                    return prompt
        prompt = self._run(context | {"messages": self._template_messages(conversation, frozenset())})
        written = prompt.count(IMAGE)
        if written != images:
            raise RequestError(f"the conversation has {images} images, but the chat template writes {written}")
        return prompt

    def _template_messages(self, conversation: Sequence[Message], typed: frozenset[str]) -> list[dict[str, Any]]:
        """Copies the messages for the template. Images are parts in the `typed` roles, and else text."""

        def content(role: str, text: str) -> str | list[dict[str, str]]:
            if role in typed and IMAGE in text:
                return as_parts(text)
            text = text.replace(IMAGE, self.framed_image)
            return [{"type": "text", "text": text}] if self._needs_parts else text

        return [{**message, "content": content(message["role"], message["content"])} for message in conversation]

    @cached_property
    def _image_template(self) -> "ChatTemplate":
        """A copy that writes IMAGE for the placeholder, which tells an image from a typed placeholder."""
        if not self._placeholder:
            return self
        return ChatTemplate(self.source.replace(self._placeholder, IMAGE), special=self._special)

    @cached_property
    def _part_separator(self) -> str:
        """What goes between two text parts: a newline, as in llama-server, unless the template joins them itself."""
        parts = [{"type": "text", "text": text} for text in ("xyzzy", "plugh")]
        try:
            prompt = self._run(self._defaults | {"messages": [{"role": "user", "content": parts}]})
        except RequestError:
            return "\n"
        return "" if "xyzzyplugh" in prompt else "\n"

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts. Some templates for images silently drop a string."""

        def shows(content: object) -> bool:
            try:
                return "xyzzy" in self._run(self._defaults | {"messages": [{"role": "user", "content": content}]})
            except RequestError:
                return False

        return "text" in self.quoted_words and not shows("xyzzy") and shows(as_parts("xyzzy"))

    def _run(self, context: Mapping[str, Any]) -> str:
        """Runs the template. A token that it joins from pieces counts only if it does so without the client's text."""
        output = self._run_signed(context)
        trusted: set[Join] = set()
        if self._signer.joins(output):
            with contextlib.suppress(RequestError):
                trusted = self._signer.joins(self._run_signed(_without_client_text(context)))
        return self._signer.finish(output, trusted)

    def _run_signed(self, context: Mapping[str, Any]) -> str:
        template = self._compiled
        signed = map_strings(self._signer.sign, context)
        try:
            return run_template(template, signed)
        except Refusal as error:
            raise _RefusedError(f"the chat template refuses this conversation: {_one_line(error)}") from None
        except SecurityError as error:
            raise ModelError(f"the chat template does what the sandbox forbids: {_one_line(error)}") from None
        except Exception as error:  # a template is a program, and can raise whatever Python can
            raise RequestError(f"the chat template fails on this conversation: {_one_line(error)}") from None

    @cached_property
    def _compiled(self) -> Template:
        try:
            return compile_template(self.source, self._signer)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is broken at line {error.lineno}: {_one_line(error.message)}"
            ) from None
        except Exception as error:  # Python's own limits on nesting, for one
            raise ModelError(f"the chat template does not compile: {_one_line(error)}") from None


def read_template(options: ChatOptions) -> str | None:
    """Gives the user's template, if there is one. It must work, unlike the one in a model's file."""
    path = options.chat_template_file
    if path and options.chat_template:
        raise RequestError("give chat_template or chat_template_file, not both")
    source = read_text(path) if path else options.chat_template
    if source is None:
        return None
    if not source.strip():
        raise RequestError(f"{path}: the chat template is empty")
    try:
        _ = ChatTemplate(source)._compiled
    except ModelError as error:
        raise RequestError(f"{path}: {error}" if path else str(error)) from None
    return source


def _without_client_text(context: Mapping[str, Any]) -> dict[str, Any]:
    """Copies a template's variables with the same turns, and with fixed text in place of all that a client wrote."""

    def blank(text: str) -> str:
        return "Hi" if text and text not in _EFFORTS else text

    def blank_message(message: Message) -> Message:
        copy = {key: map_strings(blank, value) for key, value in message.items() if key in _MESSAGE_KEYS}
        copy |= {"role": message["role"], "tool_call_id": _CALL["id"]}
        if isinstance(message["content"], list):
            copy["content"] = [part | {"text": "Hi"} if "text" in part else part for part in message["content"]]
        if "tool_calls" in message:
            copy["tool_calls"] = [_CALL] * len(message["tool_calls"])
        return copy

    variables = {name: map_strings(blank, value) for name, value in context.items()}
    variables["messages"] = [blank_message(message) for message in context["messages"]]
    variables["tools"] = [_TOOL] if context.get("tools") else None
    return variables


def _dates() -> dict[str, str]:
    """Gives today's date in the two variables that llama-server has for it."""
    today = date.today()
    return {"date_string": today.strftime("%d %b %Y"), "datetime": today.strftime("%b %d %Y")}


def _by_nearness(effort: str) -> list[str]:
    """Lists `effort`, and then the usual levels by their distance from it. Of two as near, the higher is first."""
    if effort.lower() not in _EFFORTS:
        return [effort]
    rank = _EFFORTS.index(effort.lower())
    ranks = sorted(range(len(_EFFORTS)), key=lambda other: (abs(other - rank), -other))
    return list(dict.fromkeys([effort, *(_EFFORTS[other] for other in ranks)]))


def _one_line(error: object) -> str:
    return " ".join(without_escapes(str(error))[:400].split()) or type(error).__name__
