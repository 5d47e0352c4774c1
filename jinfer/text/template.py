"""Turns a conversation into a prompt with the model's chat template."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from jinja2 import Template, TemplateSyntaxError
from jinja2.exceptions import SecurityError

from jinfer.errors import ModelError, RequestError
from jinfer.text.escaping import Escaper, unescape
from jinfer.text.files import read_text
from jinfer.text.messages import PICTURE, as_parts, normalize
from jinfer.text.sandbox import Refusal, compile_template, run_template
from jinfer.text.strings import map_strings
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import Header

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# What a model's own template puts around its placeholder, for where a template writes no picture.
_FRAMES = {"<|image_pad|>": "<|vision_start|>{}<|vision_end|>"}
# The special tokens that a model writes within its own turn.
_REPLY_TAG = re.compile("think|tool_?call", re.IGNORECASE)


class ChatTemplate:
    """A Jinja chat template. It compiles on first use, so a model with a broken one can still complete raw text.

    `placeholder` is the token that the model's template writes for a picture, if there is a projector. `special` has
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
        self._escaper = Escaper(special)
        self._reply_escaper = Escaper(spelling for spelling in special if not _REPLY_TAG.search(spelling))
        self._defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        # Templates skip roles that they do not know, so a role beyond the usual ones must be named in the source.
        self._quoted_words = frozenset(re.findall(r"""['"](\w+)(?=['"])""", source))

    @classmethod
    def of(cls, header: Header, tokenizer: Tokenizer, source: str | None = None, placeholder: str = "") -> Self:
        """The template in `source`, else the file's, else ChatML."""
        source = source or header.get("tokenizer.chat_template", str, "")
        bos, eos = (
            "" if token_id is None else tokenizer.decode([token_id], special=True)
            for token_id in (tokenizer.bos_id, tokenizer.eos_id)
        )
        source = CHATML if source in ("", "chatml") else source
        special = tokenizer.special_spellings(source)
        return cls(source, bos_token=bos, eos_token=eos, placeholder=placeholder, special=special)

    def normalize(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return normalize(messages, self._quoted_words)

    def escape(self, value: Any, role: str = "user") -> Any:
        """Escapes the special tokens in all strings of `value`. The assistant keeps its thinking and call tags."""
        return map_strings(self._reply_escaper if role == "assistant" else self._escaper, value)

    def render(
        self, messages: Sequence[Mapping[str, Any]], /, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The prompt for `messages`, with PICTURE in the place of each picture's placeholder.

        The template also sees `variables`, such as `tools` and `enable_thinking`.
        """
        conversation = self.normalize(messages)
        context = self._defaults | variables | {"add_generation_prompt": add_generation_prompt}
        pictures = sum(message["content"].count(PICTURE) for message in conversation)
        # The template writes the pictures of every role, or else the user's, or else none.
        roles = frozenset(message["role"] for message in conversation if PICTURE in message["content"])
        for typed in filter(None, dict.fromkeys([roles, roles & {"user"}])):
            with contextlib.suppress(RequestError):
                prompt = self._marking._fill(context | {"messages": self._shaped(conversation, typed)})
                if prompt.count(PICTURE) == pictures:
                    return prompt
        prompt = self._fill(context | {"messages": self._shaped(conversation, frozenset())})
        if (written := prompt.count(PICTURE)) != pictures:
            raise RequestError(f"the conversation has {pictures} pictures, but the chat template writes {written}")
        return prompt

    def _shaped(self, conversation: list[dict[str, Any]], typed: frozenset[str]) -> list[dict[str, Any]]:
        """Pictures are parts of their own in the `typed` roles, and are written into the text in the others."""
        framed = _FRAMES.get(self._placeholder, "{}").format(PICTURE)

        def content(role: str, text: str) -> str | list[dict[str, str]]:
            if role in typed and PICTURE in text:
                return as_parts(text)
            text = text.replace(PICTURE, framed)
            return [{"type": "text", "text": text}] if self._needs_parts else text

        return [message | {"content": content(message["role"], message["content"])} for message in conversation]

    @cached_property
    def _marking(self) -> "ChatTemplate":
        """It writes PICTURE for its placeholder, which tells a picture from a placeholder that somebody typed."""
        return ChatTemplate(self.source.replace(self._placeholder, PICTURE)) if self._placeholder else self

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for pictures lose, without a word, content that is a string."""

        def shows(content: object) -> bool:
            try:
                return "xyzzy" in self._run(self._defaults | {"messages": [{"role": "user", "content": content}]})
            except RequestError:
                return False

        return "text" in self._quoted_words and not shows("xyzzy") and shows(as_parts("xyzzy"))

    def _fill(self, context: dict[str, Any]) -> str:
        try:
            return self._run(context)
        except RequestError:
            if context.get("reasoning_effort") != "high":
                raise
        # Clients ask for "high", which some templates know only as "xhigh".
        return self._run(context | {"reasoning_effort": "xhigh"})

    def _run(self, context: Mapping[str, Any]) -> str:
        template = self._compiled
        try:
            return run_template(template, context)
        except Refusal as error:
            raise RequestError(f"the chat template refuses this conversation: {_one_line(error)}") from None
        except SecurityError as error:
            raise ModelError(f"the chat template does what the sandbox forbids: {_one_line(error)}") from None
        except Exception as error:  # a template is a program, and can raise whatever Python can
            raise RequestError(f"the chat template fails on this conversation: {_one_line(error)}") from None

    @cached_property
    def _compiled(self) -> Template:
        try:
            return compile_template(self.source)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is broken at line {error.lineno}: {_one_line(error.message)}"
            ) from None
        except Exception as error:  # Python's own limits on nesting, for one
            raise ModelError(f"the chat template does not compile: {_one_line(error)}") from None


def read_template(path: str) -> str:
    """A template that the user names must work, unlike the one in a model's file."""
    if not (source := read_text(path)).strip():
        raise RequestError(f"{path}: the chat template is empty")
    try:
        _ = ChatTemplate(source)._compiled
    except ModelError as error:
        raise RequestError(f"{path}: {error}") from None
    return source


def _one_line(error: object) -> str:
    return " ".join(unescape(str(error))[:400].split()) or type(error).__name__
