"""The base of the formats that write a tool call as a JSON object, `{"name": ..., "arguments": {...}}`."""

import functools
import re
from collections.abc import Iterator, Mapping

from jinfer.text.grammar import lark
from jinfer.text.parsing.calls import CallLog
from jinfer.text.parsing.scanner import Markers, Reading, Scanner, Write
from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.schemas import standalone
from jinfer.text.tool_parsers.unordered import quoted
from jinfer.text.tool_parsers.value_rules import ValueRules
from jinfer.text.tools import Tool, ToolSet

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

_NAME = r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"]*)"'
_FIRST_CALL = re.compile(rf"(?:{OPEN})?\s*\[?{_NAME}")
_NEXT_CALL = re.compile(_NAME)
_ARGUMENTS = re.compile(r'\s*(?:,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)|(?=\}))')
_NO_CALLS = re.compile(rf"{OPEN}\s*\[\s*\]")
_SPECIAL_IN_STRING = re.compile(r'["\\]')
_SPECIAL_OUTSIDE_STRING = re.compile(r'["{}]')
_BRACE = Markers(["}"])
_COMMA = Markers([","])
_BRACKET = Markers(["]"])
_CLOSE = Markers([CLOSE])

_OBJECT = {"type": "object"}


class JsonCallParser(ToolParser):
    """Reads JSON calls, alone or in a list, with or without tags. A subclass's grammar fixes one of these."""

    arguments_key = "arguments"

    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        calls_before = len(log)
        prefix = yield from scanner.match(_FIRST_CALL)
        while prefix and prefix["name"] in tools:
            scanner.take(prefix.end())
            log.open(prefix["name"])
            yield from _read_arguments(scanner, log)
            yield from scanner.skip(_BRACE)
            if not (yield from scanner.skip(_COMMA)):
                break
            prefix = yield from scanner.match(_NEXT_CALL)
        if len(log) == calls_before:
            empty_list = _NO_CALLS.match(scanner.text)
            if not empty_list:
                return False
            scanner.take(empty_list.end())
        yield from scanner.skip(_BRACKET)
        yield from scanner.skip(_CLOSE)
        return True

    def prefix_rule(self, name: str) -> str:
        """Returns the grammar of a call's object up to the end of the tool's name."""
        return f"OPEN {quoted('name')} COLON {quoted(name)}"

    def call_rules(self, tool_set: ToolSet) -> Iterator[str]:
        """Yields the grammar of one call's object, as the rule `call`."""
        yield "call: " + " | ".join(
            f"{self.prefix_rule(name)} COMMA {quoted(self.arguments_key)} COLON t{index} END"
            for index, name in enumerate(tool_set.callable)
        )
        values = ValueRules(lambda _, tool, schema, json_rule: json_rule(standalone(schema, tool.schema)))
        for index, tool in enumerate(tool_set.callable.values()):
            yield from _argument_rules(f"t{index}", tool, values)
        yield from values.rules


def _read_arguments(scanner: Scanner, log: CallLog) -> Reading[None]:
    key = yield from scanner.match(_ARGUMENTS)
    if key:
        scanner.take(key.end())
    if key and scanner.text.startswith("{"):
        if (yield from _copy_object(scanner, log.write)):
            log.close()
    elif key or not (scanner.ended and scanner.truncated):
        log.write("{}")
        log.close()
    else:
        scanner.take()


def _copy_object(scanner: Scanner, write: Write) -> Reading[bool]:
    """Passes on the JSON object that comes next. Returns False if the text ends first."""
    depth = 0
    in_string = False
    while (yield from scanner.more()):
        pattern = _SPECIAL_IN_STRING if in_string else _SPECIAL_OUTSIDE_STRING
        found = pattern.search(scanner.text)
        write(scanner.take(found.end() if found else None))
        character = found[0] if found else ""
        if character == "\\" and (yield from scanner.more()):
            write(scanner.take(1))
        elif character == '"':
            in_string = not in_string
        elif character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if not depth:
            return True
    return False


def _argument_rules(rule: str, tool: Tool, values: ValueRules) -> Iterator[str]:
    """Yields the grammar of a tool's arguments, which may come in any order."""

    def entry(key: str, state: str) -> str:
        value = values.name(tool, tool.arguments[key], fallback={})
        return f"{quoted(key)} COLON {value} {rule}_after::{state}"

    count = len(tool.arguments)
    if not tool.is_plain or count > lark.MAX_UNORDERED:
        whole = values.name(tool, {"allOf": [tool.schema, _OBJECT]}, fallback=_OBJECT)
        yield f"{rule}: {whole}"
        return
    if not count:
        yield f"{rule}: OPEN END"
        return
    empty = "" if tool.required else " | OPEN END"
    entries = lark.in_any_order(functools.partial(entry, key) for key in tool.arguments)
    yield f"{rule}: OPEN {rule}_next::0{empty}"
    yield f"{rule}_next::_: {' | '.join(entries)}"
    yield f"{rule}_after::_: COMMA {rule}_next::_ {lark.unless_all(count)} | END {lark.if_all(len(tool.required))}"
