"""Turns a conversation into a prompt with the model's chat template."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from jinja2 import Template, TemplateSyntaxError
from jinja2.exceptions import SecurityError

from jinfer.errors import ModelError, RequestError
from jinfer.text.files import read_text
from jinfer.text.messages import normalize
from jinfer.text.sandbox import Refusal, compile_template, run_template
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import Header

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatTemplate:
    """A Jinja chat template. It compiles on first use, so a model with a broken one can still complete raw text."""

    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        self.source = source
        self._defaults = {"bos_token": bos_token, "eos_token": eos_token, "tools": None, "documents": None}
        # Templates skip roles that they do not know, so a role beyond the usual ones must be named in the source.
        self._quoted_words = frozenset(re.findall(r"""['"](\w+)(?=['"])""", source))

    @classmethod
    def of(cls, header: Header, tokenizer: Tokenizer, source: str | None = None) -> Self:
        """The template in `source`, else the file's, else ChatML."""
        source = source or header.get("tokenizer.chat_template", str, "")
        bos, eos = (
            "" if token_id is None else tokenizer.decode([token_id], special=True)
            for token_id in (tokenizer.bos_id, tokenizer.eos_id)
        )
        return cls(CHATML if source in ("", "chatml") else source, bos_token=bos, eos_token=eos)

    def normalize(self, messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return normalize(messages, self._quoted_words)

    def render(
        self, messages: Sequence[Mapping[str, Any]], /, *, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """The prompt for `messages`. The template also sees `variables`, such as `tools` and `enable_thinking`."""
        conversation = self.normalize(messages)
        context = (
            self._defaults | variables | {"messages": conversation, "add_generation_prompt": add_generation_prompt}
        )
        try:
            return self._run(context)
        except RequestError:
            if variables.get("reasoning_effort") != "high":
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
    return " ".join(str(error)[:400].split()) or type(error).__name__
