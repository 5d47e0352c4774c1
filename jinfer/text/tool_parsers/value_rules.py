"""What every form of tool call provides."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jinfer.errors import RequestError
from jinfer.text.grammar import lark
from jinfer.text.parsing.calls import CallLog
from jinfer.text.parsing.scanner import Reading, Scanner
from jinfer.text.schemas import Schema, mentions, standalone, without_patterns
from jinfer.text.tool_parsers.unordered import TERMINALS, UnorderedJson
from jinfer.text.tools import Tool, ToolSet

log = logging.getLogger(__name__)

MAX_UNFOLDED_BYTES = 1 << 24

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
Messages = list[dict[str, Any]]
JsonRule = Callable[[Schema], str]  # gives the expression for JSON that fits a schema


class ToolParser(ABC):
    tag: str | None = OPEN  # starts a call anywhere in an answer; without one, a call is the whole answer

    def present(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        """The conversation and the tools that the template should get."""
        return messages, tools

    @abstractmethod
    def heads(self, name: str) -> list[str]:
        """The ways in which a call starts, up to the end of the tool's name. Thinking needs all that to end."""

    def untagged_heads(self, name: str) -> list[str]:
        """Returns the starts of a call whose opening tag was left out. They count only at the start of a line."""
        return []

    @abstractmethod
    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        """Reads the calls that start at the scanner. If none does, it reads nothing and gives False."""

    @abstractmethod
    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        """The grammar of a reply's calls, as the rule `calls`."""


class ValueRules:
    """The rules for the arguments' values. Those that are alike share one, which keeps the grammar small.

    `write` gives a rule's body from its name, a tool, a part of that tool's schema, and the way to write JSON. An empty
    body is no rule.
    """

    def __init__(self, write: Callable[[str, Tool, Any, JsonRule], str]) -> None:
        self.rules = list(TERMINALS)
        self._write = write
        self._size = 0
        self._names: dict[str, str] = {}

    def name(self, tool: Tool, schema: Any, fallback: Any) -> str:
        key = json.dumps([standalone(schema, tool.schema), tool.strict])
        self._size += len(key)
        if self._size > MAX_UNFOLDED_BYTES:
            raise RequestError(
                f"with references written out, the tools are over the limit of {MAX_UNFOLDED_BYTES:,} bytes"
            )
        if key not in self._names:
            name = f"v{len(self._names)}"
            body = self._enforceable(name, tool, [schema, without_patterns(schema), fallback])
            self._names[key] = name if body else ""
            self.rules += [f"{name}: {body}"] if body else []
        return self._names[key]

    def _enforceable(self, name: str, tool: Tool, schemas: list[Any]) -> str:
        """From the first schema that compiles: one tool with a look-ahead in a pattern must not stop an agent."""
        first_fault = None
        for schema in schemas:
            body = self._write(name, tool, schema, lark.json_value)
            if not body:
                break
            matcher = lark.compile_rules(f"start: {body}")
            first_fault = first_fault or lark.fault(matcher, exact=True)
            if first_fault and tool.strict:
                raise RequestError(f"the schema of the strict tool {tool.name!r} cannot be enforced: {first_fault}")
            if not matcher.is_error():
                break
        if first_fault:
            log.warning("an argument of the tool %r is enforced only in part: %s", tool.name, first_fault)
        if body and mentions(schema, "properties", "$ref"):
            return self._in_any_order(name, tool, schema) or body
        return body

    def _in_any_order(self, name: str, tool: Tool, schema: Any) -> str | None:
        """Returns a body whose objects take their properties in any order, unless that is too large to compile."""
        unordered = UnorderedJson(name)
        try:
            body = "\n".join([self._write(name, tool, schema, unordered.value), *unordered.rules])
        except RequestError:
            return None
        matcher = lark.compile_rules("\n".join([f"start: {body}", *TERMINALS]))
        return None if matcher.is_error() else body
