"""Hermes tool calls, which Qwen2.5 and Qwen3 write: each JSON object has its own pair of tags."""

from collections.abc import Iterator

from jinfer.text.tool_parsers.json_calls import CLOSE, OPEN, JsonCallParser
from jinfer.text.tools import ToolSet


class HermesParser(JsonCallParser):
    tag = OPEN

    def matches(self, template: str) -> bool:
        return OPEN in template and "tools" in template

    def prefixes(self, name: str) -> list[str]:
        return [f'{OPEN}\n{{"name": "{name}"']

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        further = "(SPACE? tagged)* SPACE?" if tool_set.parallel else ""
        yield f"calls: tagged {further}"
        yield f'tagged: "{OPEN}" SPACE? call SPACE? "{CLOSE}"'
        yield from self.call_rules(tool_set)
