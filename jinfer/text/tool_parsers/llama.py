"""Llama 3.1's tool calls: one JSON object is the whole answer."""

from collections.abc import Iterator
from typing import Any

from jinfer.text.grammar import lark
from jinfer.text.parsing.tool_parser import Messages
from jinfer.text.tool_parsers.json_calls import JsonCallParser
from jinfer.text.tools import ToolSet

# The indent, colon and comma of each way in which the model spaces its JSON.
_SPACINGS = [("", ":", ","), ("", ": ", ", "), ("\n  ", ": ", ",\n  "), ("\n    ", ": ", ",\n    ")]


class LlamaParser(JsonCallParser):
    arguments_key = "parameters"

    def matches(self, template: str) -> bool:
        return '"parameters": ' in template and "ipython" in template

    def template_inputs(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        """Gives each call a message of its own, since the template takes no more."""
        split = []
        for message in messages:
            calls = message.get("tool_calls")
            if calls:
                split += [message | {"tool_calls": [call]} for call in calls]
            else:
                split.append(message)
        return split, tools

    def prefixes(self, name: str) -> list[str]:
        return [
            f'{{{indent}{type_field}"name"{colon}"{name}"'
            for indent, colon, comma in _SPACINGS
            for type_field in ("", f'"type"{colon}"function"{comma}')
        ]

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        yield "calls: call"
        yield from self.call_rules(tool_set)

    def prefix_rule(self, name: str) -> str:
        """Allows only the listed prefixes, since nothing else tells a call from an answer in JSON."""
        return lark.any_of(map(lark.literal, self.prefixes(name)))
