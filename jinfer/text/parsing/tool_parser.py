"""The interface of a tool-call format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from jinfer.text.chat_format import CHATML_FORMAT, ChatFormat
from jinfer.text.parsing.calls import CallLog
from jinfer.text.parsing.scanner import Reading, Scanner
from jinfer.text.tools import Tool, ToolSet

Messages = list[dict[str, Any]]


class ToolParser(ABC):
    """One way in which models write tool calls. Its parser and its grammar sit side by side, so that they agree."""

    chat_format: ChatFormat = CHATML_FORMAT
    tag: str | None = None  # starts a call anywhere in an answer; without one, a call is the whole answer

    @abstractmethod
    def matches(self, template: str) -> bool:
        """Returns whether a chat template, given as Jinja source, teaches this format."""

    @abstractmethod
    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        """Reads the calls that start at the scanner into `log`. If none does, it reads nothing and returns False."""

    @abstractmethod
    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        """Yields the Lark grammar of a reply's calls. Its root is the rule `calls`."""

    @abstractmethod
    def prefixes(self, name: str) -> list[str]:
        """Lists the ways in which a call starts, up to the end of the tool's name. Only a whole one ends thinking."""

    def untagged_prefixes(self, name: str) -> list[str]:
        """Lists the starts of a call whose opening tag was left out. They count only at the start of a line."""
        return []

    def template_inputs(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        """Returns the conversation and the tools as the chat template should get them."""
        return messages, tools
