"""Writes the grammar of each argument's value, enforcing as much of its schema as compiles."""

import json
import logging
from collections.abc import Callable
from typing import Any

from jinfer.errors import RequestError
from jinfer.text.grammar import lark
from jinfer.text.schemas import Schema, mentions, standalone, without_patterns
from jinfer.text.tool_parsers.unordered import TERMINALS, UnorderedJson
from jinfer.text.tools import Tool

log = logging.getLogger(__name__)

MAX_UNFOLDED_BYTES = 1 << 24


JsonRule = Callable[[Schema], str]  # gives the expression for JSON that fits a schema


class ValueRules:
    """Collects the rules for argument values. Equal schemas share one rule, which keeps the grammar small.

    `write` returns a rule's body, given its name, a tool, a part of that tool's schema, and the way to write JSON. An
    empty body means that no rule is needed.
    """

    def __init__(self, write: Callable[[str, Tool, Any, JsonRule], str]) -> None:
        self.rules = list(TERMINALS)
        self._write = write
        self._size = 0
        self._names: dict[str, str] = {}

    def name(self, tool: Tool, schema: Any, fallback: Any) -> str:
        """Returns the name of the rule for `schema`. `fallback` takes its place if it does not compile."""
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
            if body:
                self.rules.append(f"{name}: {body}")
        return self._names[key]

    def _enforceable(self, name: str, tool: Tool, schemas: list[Any]) -> str:
        """Returns the body for the first schema that compiles.

        One tool with a look-ahead in a pattern must not stop an agent.
        """
        first_error = None
        for schema in schemas:
            body = self._write(name, tool, schema, lark.json_value)
            if not body:
                break
            matcher = lark.compile_rules(f"start: {body}")
            first_error = first_error or lark.compile_error(matcher, exact=True)
            if first_error and tool.strict:
                raise RequestError(f"the schema of the strict tool {tool.name!r} cannot be enforced: {first_error}")
            if not matcher.is_error():
                break
        if first_error:
            log.warning("an argument of the tool %r is enforced only in part: %s", tool.name, first_error)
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
