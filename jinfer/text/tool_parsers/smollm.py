"""SmolLM2's tool calls: one pair of tags holds a list of JSON objects."""

import itertools
from collections.abc import Iterator
from typing import Any

from jinfer.text import large_json
from jinfer.text.parsing.tool_parser import Messages
from jinfer.text.tool_parsers.json_calls import CLOSE, OPEN, JsonCallParser
from jinfer.text.tools import ToolSet

_INSTRUCTIONS = """You are a helpful assistant. You can call these tools:
<tools>{tools}</tools>

To call them, reply in this format:
<tool_call>[
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
]</tool_call>

Call a tool only if the question needs it. Otherwise answer the question yourself."""


class SmolLMParser(JsonCallParser):
    """The fallback for a template that knows nothing of tools. A system message of ours teaches the format."""

    tag = OPEN

    def matches(self, template: str) -> bool:
        return True

    def template_inputs(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        """Turns the tools, the calls and their results into plain messages."""
        plain: Messages = []
        if tools:
            plain.append({"role": "system", "content": _INSTRUCTIONS.format(tools=_json(tools))})
        for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            if are_results:
                content = "\n".join(f"Tool result: {message['content']}" for message in group)
                plain.append({"role": "user", "content": content})
            else:
                plain += map(_with_calls_as_text, group)
        return plain, []

    def prefixes(self, name: str) -> list[str]:
        return [f'{OPEN}[{space}{{"name": "{name}"' for space in ("", "\n")]

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        further = "(COMMA call)*" if tool_set.parallel else ""
        optional = "" if tool_set.required else "?"
        yield f'calls: "{OPEN}" SPACE? "[" SPACE? (call {further} SPACE?){optional} "]" SPACE? "{CLOSE}"'
        yield from self.call_rules(tool_set)


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    listed = _json([{"name": each["name"], "arguments": each["arguments"]} for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}{OPEN}{listed}{CLOSE}"}


def _json(value: Any) -> str:
    return large_json.dumps(value, ensure_ascii=False, default=str)
