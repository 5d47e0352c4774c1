"""Values that a model writes without quotes, where only the schema tells 123 from "123"."""

import json
from typing import Any

from llguidance import regex_to_lark

from jinfer.text.grammar import lark
from jinfer.text.parsing.scanner import SPACES, Write
from jinfer.text.schemas import Schema, branches, constants, standalone, type_of, types_of
from jinfer.text.tool_parsers.value_rules import JsonRule
from jinfer.text.tools import Tool

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates write them into the history
_CONTAINERS = {"[": "array", "{": "object"}
_LONGEST_SCALAR = 64


class ValueWriter:
    """Writes a value as JSON, and as it comes once its type is known. JSON that fits the schema wins over a string."""

    def __init__(self, tool: Tool, schema: Any, write: Write) -> None:
        self._tool = tool
        self._schema = schema
        self._types = tool.types(schema)
        self._write = write
        self._held: list[str] = []
        self._size = 0
        self._first = ""  # of what is held: its length, and its first visible character
        self._known: str | None = None

    def write(self, text: str) -> None:
        if self._known:
            self._write(_escaped(text) if self._known == "string" else text)
            return
        self._held.append(text)
        start = text[: max(0, _LONGEST_SCALAR + 1 - self._size)]  # what comes later cannot count, however it is cut
        self._size = self._size + len(text)
        self._first = self._first or start.lstrip(SPACES)[:1]
        if _CONTAINERS.get(self._first) in self._types:
            if "string" not in self._types:
                self._begin("json")
        elif self._size > (_LONGEST_SCALAR if self._types != {"string"} else 0) and "string" in self._types:
            self._begin("string")

    def close(self) -> None:
        if not self._known:
            text = "".join(self._held).strip(SPACES)
            if self._is_json(text := _PYTHON.get(text, text)):
                self._write(text)
                return
            self._begin("string")
        self._write('"' if self._known == "string" else "")

    def _begin(self, kind: str) -> None:
        self._known = kind
        self._write('"' if kind == "string" else "")
        self.write("".join(self._held).removeprefix("\n"))

    def _is_json(self, text: str) -> bool:
        try:
            kind = type_of(value := json.loads(text))
            compact = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return False
        if "string" not in self._types:
            return True
        return (
            kind != "string" and kind in self._types and lark.fits(standalone(self._schema, self._tool.schema), compact)
        )


def string_terminals(tool: Tool, schema: Any) -> list[str] | None:
    """The strings that `schema` allows, as alternatives of a terminal. None is any text."""
    found = []
    for branch in branches(schema, tool.schema):
        if (listed := constants(branch)) is not None:
            found += [lark.literal(value) for value in listed if isinstance(value, str)]
        elif "string" in types_of(branch):
            if not (limits := _string_limits(branch)):
                return None
            found.append(" & ".join(limits))
    return found


def json_rules(tool: Tool, schema: Any, json_rule: JsonRule) -> list[str]:
    """All else that `schema` allows, as alternatives of a rule."""
    if not (types := sorted(tool.types(schema) - {"string"})):
        return []
    whole = standalone({"allOf": [schema, {"type": types}]}, tool.schema)
    words = [
        lark.literal(word)
        for word, text in _PYTHON.items()
        if type_of(json.loads(text)) in types and lark.fits(whole, text.encode())
    ]
    return [json_rule(whole), *words]


def _string_limits(branch: Schema) -> list[str]:
    low, high, pattern = (branch.get(key) for key in ("minLength", "maxLength", "pattern"))
    low, high = (bound if type(bound) is int else "" for bound in (low, high))
    limits = [f"/(?s:.){{{low or 0},{high}}}/"] if low or high != "" else []
    if isinstance(pattern, str):
        closed = pattern.endswith("$") and not pattern.endswith("\\$")
        inner = regex_to_lark((pattern[:-1] if closed else pattern).removeprefix("^"), "dw")
        limits.append(f"/{'' if pattern.startswith('^') else '(?s:.*)'}(?:{inner}){'' if closed else '(?s:.*)'}/")
    return limits


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
