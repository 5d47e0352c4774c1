"""What every form of tool call provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinfer.errors import RequestError
from jinfer.text import lark
from jinfer.text.calls import CallLog
from jinfer.text.scanner import Reading, Scanner
from jinfer.text.schemas import without_patterns
from jinfer.text.tools import Tool, Toolbox

OPEN, CLOSE = "<tool_call>", "</tool_call>"
Messages = list[dict[str, Any]]


class Form(ABC):
    tag: str | None = OPEN  # starts a call anywhere in an answer; without one, a call is the whole answer

    def present(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        """The conversation and the tools that the template should get."""
        return messages, tools

    @abstractmethod
    def heads(self, name: str) -> list[str]:
        """The ways in which a call starts, up to the end of the tool's name. Thinking needs all that to end."""

    @abstractmethod
    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        """Reads the calls that start at the scanner. If none does, it reads nothing and gives False."""

    @abstractmethod
    def rules(self, toolbox: Toolbox) -> Iterator[str]:
        """The grammar of a reply's calls, as the rule `calls`."""


def enforceable(tool: Tool, schema: Any, rule: Callable[[Any], str], fallback: str) -> str:
    """`rule(schema)`, loosened until it compiles: one tool with a look-ahead in a pattern must not stop an agent."""
    exact = rule(schema)
    if not (fault := lark.fault(f"start: {exact}", exact=tool.strict)):
        return exact
    if tool.strict:
        raise RequestError(f"the schema of the strict tool {tool.name!r} cannot be enforced: {fault}")
    loose = rule(without_patterns(schema))
    return fallback if lark.fault(f"start: {loose}", exact=False) else loose
