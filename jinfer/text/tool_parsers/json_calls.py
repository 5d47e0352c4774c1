"""Calls as JSON objects, `{"name": ..., "arguments": {...}}`, in three wrappings."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jinfer.text import large_json
from jinfer.text.grammar import lark
from jinfer.text.parsing.calls import CallLog
from jinfer.text.parsing.scanner import Markers, Reading, Scanner, Write
from jinfer.text.schemas import standalone
from jinfer.text.tool_parsers.unordered import quoted
from jinfer.text.tool_parsers.value_rules import CLOSE, OPEN, Messages, ToolParser, ValueRules
from jinfer.text.tools import Tool, ToolSet

_NAME = r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"'
_FIRST = re.compile(rf"(?:{OPEN})?\s*\[?{_NAME}")
_NEXT = re.compile(_NAME)
_ARGUMENTS = re.compile(r'\s*(?:,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)|(?=\}))')
_NO_CALLS = re.compile(rf"{OPEN}\s*\[\s*\]")
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE = re.compile(r'["{}]')
_BRACE, _COMMA, _BRACKET, _CLOSE = (Markers([text]) for text in ("}", ",", "]", CLOSE))

_OBJECT = {"type": "object"}

_INSTRUCTIONS = """You are a helpful assistant. You can call these tools:
<tools>{tools}</tools>

To call them, reply in this format:
<tool_call>[
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
]</tool_call>

Call a tool only if the question needs it. Otherwise answer the question yourself."""


class _Objects(ToolParser):
    key = "arguments"

    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        before = len(log)
        head = yield from scanner.match(_FIRST)
        while head and head[1] in tools:
            scanner.take(head.end())
            log.open(head[1])
            yield from _read_arguments(scanner, log)
            yield from scanner.skip(_BRACE)
            head = (yield from scanner.match(_NEXT)) if (yield from scanner.skip(_COMMA)) else None
        if len(log) == before:
            if not (empty := _NO_CALLS.match(scanner.text)):
                return False
            scanner.take(empty.end())
        yield from scanner.skip(_BRACKET)
        yield from scanner.skip(_CLOSE)
        return True

    def _head_rule(self, name: str) -> str:
        return f"OPEN {quoted('name')} COLON {quoted(name)}"

    def _call_rules(self, tool_set: ToolSet) -> Iterator[str]:
        yield "call: " + " | ".join(
            f"{self._head_rule(name)} COMMA {quoted(self.key)} COLON t{index} END"
            for index, name in enumerate(tool_set.callable)
        )
        values = ValueRules(lambda _, tool, schema, json_rule: json_rule(standalone(schema, tool.schema)))
        for index, tool in enumerate(tool_set.callable.values()):
            yield from _argument_rules(f"t{index}", tool, values)
        yield from values.rules


class HermesParser(_Objects):
    """Qwen2.5 and Qwen3: each object has its own pair of tags."""

    def heads(self, name: str) -> list[str]:
        return [f'{OPEN}\n{{"name": "{name}"']

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        yield "calls: tagged " + ("(SPACE? tagged)* SPACE?" if tool_set.parallel else "")
        yield f'tagged: "{OPEN}" SPACE? call SPACE? "{CLOSE}"'
        yield from self._call_rules(tool_set)


class LlamaParser(_Objects):
    """Llama 3.1: one object is the whole answer."""

    tag = None
    key = "parameters"

    def present(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        """The template takes one call to a message."""
        each = [[m | {"tool_calls": [call]} for call in m.get("tool_calls", ())] or [m] for m in messages]
        return list(itertools.chain(*each)), tools

    def heads(self, name: str) -> list[str]:
        layouts = [("", ":", ","), ("", ": ", ", "), ("\n  ", ": ", ",\n  "), ("\n    ", ": ", ",\n    ")]
        return [
            f'{{{indent}{kind}"name"{colon}"{name}"'
            for indent, colon, comma in layouts
            for kind in ("", f'"type"{colon}"function"{comma}')
        ]

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        yield "calls: call"
        yield from self._call_rules(tool_set)

    def _head_rule(self, name: str) -> str:
        """Only these tell a call from an answer in JSON."""
        return lark.any_of(map(lark.literal, self.heads(name)))


class SmolLMParser(_Objects):
    """SmolLM2: one pair of tags holds a list. Its template knows nothing of tools, so they become plain messages."""

    def present(self, messages: Messages, tools: list[Any]) -> tuple[Messages, list[Any]]:
        plain: Messages = []
        for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            group = list(run)
            plain += [_results(group)] if are_results else map(_with_calls_as_text, group)
        if tools:
            plain.insert(0, {"role": "system", "content": _INSTRUCTIONS.format(tools=_json(tools))})
        return plain, []

    def heads(self, name: str) -> list[str]:
        return [f'{OPEN}[{space}{{"name": "{name}"' for space in ("", "\n")]

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        listed = f"call {'(COMMA call)*' * tool_set.parallel} SPACE?"
        yield f'calls: "{OPEN}" SPACE? "[" SPACE? ({listed}){"" if tool_set.required else "?"} "]" SPACE? "{CLOSE}"'
        yield from self._call_rules(tool_set)


def _read_arguments(scanner: Scanner, log: CallLog) -> Reading[None]:
    key = yield from scanner.match(_ARGUMENTS)
    scanner.take(key.end() if key else 0)
    if key and scanner.text.startswith("{"):
        if (yield from _copy_object(scanner, log.write)):
            log.close()
    elif key or not (scanner.ended and scanner.cut):
        log.write("{}")
        log.close()
    else:
        scanner.take()


def _copy_object(scanner: Scanner, write: Write) -> Reading[bool]:
    """Passes on the JSON object that comes next. False means that the text ended first."""
    depth = 0
    in_string = False
    while (yield from scanner.more()):
        found = (_IN_STRING if in_string else _OUTSIDE).search(scanner.text)
        write(scanner.take(found.end() if found else None))
        mark = found[0] if found else ""
        if mark == "\\" and (yield from scanner.more()):
            write(scanner.take(1))
        in_string ^= mark == '"'
        depth += (mark == "{") - (mark == "}")
        if not depth:
            return True
    return False


def _argument_rules(rule: str, tool: Tool, values: ValueRules) -> Iterator[str]:
    def entry(key: str, state: str) -> str:
        return f"{quoted(key)} COLON {values.name(tool, tool.arguments[key], {})} {rule}_after::{state}"

    count = len(tool.arguments)
    required = len(tool.required)
    if not tool.is_plain or count > lark.MAX_UNORDERED:
        yield f"{rule}: {values.name(tool, {'allOf': [tool.schema, _OBJECT]}, _OBJECT)}"
        return
    yield f"{rule}: " + " | ".join([f"OPEN {rule}_next::0"] * bool(count) + ["OPEN END"] * (not required))
    if count:
        entries = lark.in_any_order(functools.partial(entry, key) for key in tool.arguments)
        yield f"{rule}_next::_: {' | '.join(entries)}"
        yield f"{rule}_after::_: COMMA {rule}_next::_ {lark.unless_all(count)} | END {lark.if_all(required)}"


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    if not (calls := message.get("tool_calls")):
        return message
    listed = _json([{key: call["function"][key] for key in ("name", "arguments")} for call in calls])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}{OPEN}{listed}{CLOSE}"}


def _results(messages: Messages) -> dict[str, Any]:
    return {"role": "user", "content": "\n".join(f"Tool result: {m['content']}" for m in messages)}


def _json(value: Any) -> str:
    return large_json.dumps(value, ensure_ascii=False, default=str)
