"""Qwen3.5's calls: `<function=NAME>`, then `<parameter=KEY>` and a value for each argument. Nothing is escaped."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jinfer.text.grammar import lark
from jinfer.text.parsing.calls import CallLog
from jinfer.text.parsing.scanner import Markers, Reading, Scanner
from jinfer.text.parsing.tool_parser import ToolParser
from jinfer.text.tool_parsers.json_calls import CLOSE, OPEN
from jinfer.text.tool_parsers.unquoted import ValueWriter, json_rules, string_terminals
from jinfer.text.tool_parsers.value_rules import JsonRule, ValueRules
from jinfer.text.tools import Tool, ToolSet

_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"
_END_FUNCTION = "</function>"
_END_CALL = f"{_END_FUNCTION}\n{CLOSE}"
_PREFIX = re.compile(rf"(?:{OPEN}\s*)?<function=([^>\n]*)>")
_KEY = re.compile(r"([^>\n]*)>")

# Values hold tag-like text, and models forget closing tags. So only a tag that starts a line can end a value.
_STOPS = [f"{_END_PARAMETER}\n<", _PARAMETER, _END_CALL]
_VALUE_ENDS = Markers([*(f"\n{stop}" for stop in _STOPS), *(f"{_END_PARAMETER}\n{stop}" for stop in _STOPS[1:])])
_TAGS = {tag: Markers([tag]) for tag in (_PARAMETER, _END_PARAMETER, _END_FUNCTION, CLOSE)}

_NO_STOP = f"~(/((?s:.*)\\n)?/ {lark.any_of(map(lark.literal, _STOPS))} /(?s:.*)/)"
# llguidance sees at once that a stop rules a value out only if what follows the stop is any bytes, as opposed to any
# characters. Otherwise it searches for a way on through every length that the value may have, until its fuel runs out.
_BYTES = r"(~/[^\s\S]/)"
_STOP_OR_LAST_LINE = f"({lark.any_of(map(lark.literal, _STOPS))} {_BYTES} | {lark.literal(_END_PARAMETER)})"
_WHOLE_VALUE = f'~(({_BYTES} "\\n")? {_STOP_OR_LAST_LINE})'
_AFTER_VALUE = lark.literal(f"\n{_END_PARAMETER}\n")


class QwenXmlParser(ToolParser):
    tag = OPEN

    def matches(self, template: str) -> bool:
        return "<function=" in template and _PARAMETER in template

    def prefixes(self, name: str) -> list[str]:
        return [f"{OPEN}\n<function={name}>"]

    def untagged_prefixes(self, name: str) -> list[str]:
        return [f"<function={name}>"]

    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        prefix = yield from scanner.match(_PREFIX)
        if not prefix or prefix[1] not in tools:
            return False
        tool = tools[prefix[1]]
        scanner.take(prefix.end())
        log.open(tool.name)
        given: set[str] = set()
        while (yield from scanner.skip(_TAGS[_PARAMETER])):
            key = yield from scanner.match(_KEY)
            if key:
                scanner.take(key.end())
                yield from _read_argument(scanner, tool, key[1], given, log)
            elif scanner.ended and _KEY.fullmatch(scanner.text + ">"):
                scanner.take()
        closed = yield from scanner.skip(_TAGS[_END_FUNCTION])
        if closed or not (scanner.ended and scanner.truncated):
            log.write("}" if given else "{}")
            log.close()
        yield from scanner.skip(_TAGS[CLOSE])
        return True

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        yield f'TEXT: "\\n" (/((?s:.*)\\n)?/ & {_NO_STOP})'
        yield f"text_then_key[lazy]: TEXT {lark.literal(_PARAMETER)}"
        yield f"text_then_end[lazy]: TEXT {lark.literal(_END_CALL)}"
        further = "(SPACE? call)* SPACE?" if tool_set.parallel else ""
        optional = "" if tool_set.required else "?"
        yield f"calls: call {further}"
        yield f'call: ("{OPEN}" SPACE?){optional} "<function=" named'
        yield "named: " + " | ".join(
            lark.literal(f"{name}>") + f' "\\n" t{index}::0' for index, name in enumerate(tool_set.callable)
        )
        values = ValueRules(_value_rule)
        for index, tool in enumerate(tool_set.callable.values()):
            yield from _argument_rules(f"t{index}", tool, values)
        yield from values.rules


def _read_argument(scanner: Scanner, tool: Tool, key: str, given: set[str], log: CallLog) -> Reading[None]:
    """Reads one value, and writes it with its key as JSON. A key that was already `given` is dropped."""
    write = log.write if key not in given else lambda _: None
    separator = "," if given else "{"
    write(f"{separator}{json.dumps(key, ensure_ascii=False)}:")
    given.add(key)
    value = ValueWriter(tool, tool.arguments.get(key, tool.others or {}), write)
    if (yield from scanner.until(_VALUE_ENDS, value.write)):
        value.close()
        yield from scanner.skip(_TAGS[_END_PARAMETER])
    elif f"{_END_PARAMETER}\n" in scanner.take() or not scanner.truncated:
        value.close()


def _argument_rules(rule: str, tool: Tool, values: ValueRules) -> Iterator[str]:
    """Yields the grammar of a tool's arguments, which may come in any order.

    `rule` is the state between two arguments. Free text ends only with the next tag, so it has a twin of that rule.
    """

    def entry(key: str, schema: Any, state: str) -> str:
        value = values.name(tool, schema, fallback={})
        return f"{key} {value} {rule}::{state}" if value else f"{key} {rule}_text::{state}"

    schemas = {lark.literal(f"{key}>"): schema for key, schema in tool.arguments.items()}
    choices = lark.in_any_order(functools.partial(entry, key, schema) for key, schema in schemas.items())
    if_more = lark.unless_all(len(schemas))
    if_done = lark.if_all(len(tool.required))
    if tool.others is not None:
        unlisted = f" & ~{lark.any_of(schemas)}" if schemas else ""
        yield f"{rule.upper()}_OTHER: /[^>\\n]{{1,128}}>/{unlisted}"
        choices.append(entry(f"{rule.upper()}_OTHER", tool.others, "_"))
        if_more = ""
    for name, to_key, to_end in [
        (rule, lark.literal(_PARAMETER), lark.literal(_END_CALL)),
        (f"{rule}_text", "text_then_key", "text_then_end"),
    ]:
        next_argument = f" | {to_key} {rule}_key::_ {if_more}" if choices else ""
        yield f"{name}::_: {to_end} {if_done}{next_argument}"
    if choices:
        yield f"{rule}_key::_: {' | '.join(choices)}"


def _value_rule(name: str, tool: Tool, schema: Any, json_rule: JsonRule) -> str:
    """Returns the body of the rule `name`, and the terminal that it needs. It is empty if any text is allowed."""
    strings = string_terminals(tool, schema)
    if strings is None:
        return ""
    choices = [f"{other} {_AFTER_VALUE}" for other in json_rules(tool, schema, json_rule)]
    terminal = ""
    if strings:
        choices.append(name.upper())
        terminal = f"\n{name.upper()}: ({lark.any_of(strings)} & {_WHOLE_VALUE}) {_AFTER_VALUE}"
    return f'"\\n" {lark.any_of(choices)}{terminal}' if choices else ""
