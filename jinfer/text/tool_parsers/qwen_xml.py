"""Qwen3.5's calls: `<function=NAME>`, then `<parameter=KEY>` and a value for each argument. Nothing is escaped."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jinfer.text.grammar import lark
from jinfer.text.parsing.calls import CallLog
from jinfer.text.parsing.scanner import Markers, Reading, Scanner
from jinfer.text.tool_parsers.unquoted import ValueWriter, json_rules, string_terminals
from jinfer.text.tool_parsers.value_rules import CLOSE, OPEN, JsonRule, ToolParser, ValueRules
from jinfer.text.tools import Tool, ToolSet

_PARAMETER = "<parameter="
_END_PARAMETER = "</parameter>"
_END_FUNCTION = "</function>"
_END_CALL = f"{_END_FUNCTION}\n{CLOSE}"
_HEAD = re.compile(rf"(?:{OPEN}\s*)?<function=([^>\n]*)>")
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
    def heads(self, name: str) -> list[str]:
        return [f"{OPEN}\n<function={name}>"]

    def untagged_heads(self, name: str) -> list[str]:
        return [f"<function={name}>"]

    def read(self, scanner: Scanner, tools: Mapping[str, Tool], log: CallLog) -> Reading[bool]:
        if not (head := (yield from scanner.match(_HEAD))) or head[1] not in tools:
            return False
        scanner.take(head.end())
        log.open(head[1])
        given: set[str] = set()
        while (yield from scanner.skip(_TAGS[_PARAMETER])):
            if key := (yield from scanner.match(_KEY)):
                scanner.take(key.end())
                yield from _read_argument(scanner, tools[head[1]], key[1], given, log)
            elif scanner.ended and _KEY.fullmatch(scanner.text + ">"):
                scanner.take()
        closed = yield from scanner.skip(_TAGS[_END_FUNCTION])
        if closed or not (scanner.ended and scanner.cut):
            log.write("}" if given else "{}")
            log.close()
        yield from scanner.skip(_TAGS[CLOSE])
        return True

    def rules(self, tool_set: ToolSet) -> Iterator[str]:
        yield f'TEXT: "\\n" (/((?s:.*)\\n)?/ & {_NO_STOP})'
        yield f"text_then_key[lazy]: TEXT {lark.literal(_PARAMETER)}"
        yield f"text_then_end[lazy]: TEXT {lark.literal(_END_CALL)}"
        yield "calls: call " + ("(SPACE? call)* SPACE?" if tool_set.parallel else "")
        yield f'call: ("{OPEN}" SPACE?){"" if tool_set.required else "?"} "<function=" named'
        yield "named: " + " | ".join(
            lark.literal(f"{name}>") + f' "\\n" t{index}::0' for index, name in enumerate(tool_set.callable)
        )
        values = ValueRules(_value_rule)
        for index, tool in enumerate(tool_set.callable.values()):
            yield from _argument_rules(f"t{index}", tool, values)
        yield from values.rules


def _read_argument(scanner: Scanner, tool: Tool, key: str, given: set[str], log: CallLog) -> Reading[None]:
    write = log.write if key not in given else lambda _: None
    write(f"{',' if given else '{'}{json.dumps(key, ensure_ascii=False)}:")
    given.add(key)
    value = ValueWriter(tool, tool.arguments.get(key, tool.others or {}), write)
    if (yield from scanner.until(_VALUE_ENDS, value.write)):
        value.close()
        yield from scanner.skip(_TAGS[_END_PARAMETER])
    elif f"{_END_PARAMETER}\n" in scanner.take() or not scanner.cut:
        value.close()


def _argument_rules(rule: str, tool: Tool, values: ValueRules) -> Iterator[str]:
    """`rule` is the place between arguments. Free text ends with the next tag, so it has a rule like it."""

    def entry(key: str, schema: Any, state: str) -> str:
        value = values.name(tool, schema, {})
        return f"{key} {value} {rule}::{state}" if value else f"{key} {rule}_text::{state}"

    keys = [lark.literal(f"{key}>") for key in tool.arguments]
    named = [functools.partial(entry, *pair) for pair in zip(keys, tool.arguments.values(), strict=True)]
    choices = lark.in_any_order(named)
    if tool.others is not None:
        yield f"{rule.upper()}_OTHER: /[^>\\n]{{1,128}}>/" + (f" & ~{lark.any_of(keys)}" if keys else "")
        choices.append(entry(f"{rule.upper()}_OTHER", tool.others, "_"))
    more = "" if tool.others is not None else lark.unless_all(len(keys))
    done = lark.if_all(len(tool.required))
    for name, to_key, to_end in [
        (rule, lark.literal(_PARAMETER), lark.literal(_END_CALL)),
        (f"{rule}_text", "text_then_key", "text_then_end"),
    ]:
        yield f"{name}::_: {to_end} {done}" + (f" | {to_key} {rule}_key::_ {more}" if choices else "")
    if choices:
        yield f"{rule}_key::_: {' | '.join(choices)}"


def _value_rule(name: str, tool: Tool, schema: Any, json_rule: JsonRule) -> str:
    """The body of the rule `name`, then the terminal that it needs. It is empty for a value that may be any text."""
    strings = string_terminals(tool, schema)
    if strings is None:
        return ""
    others = json_rules(tool, schema, json_rule)
    choices = [f"{other} {_AFTER_VALUE}" for other in others] + [name.upper()] * bool(strings)
    terminal = f"\n{name.upper()}: ({lark.any_of(strings)} & {_WHOLE_VALUE}) {_AFTER_VALUE}" if strings else ""
    return f'"\\n" {lark.any_of(choices)}{terminal}' if choices else ""
