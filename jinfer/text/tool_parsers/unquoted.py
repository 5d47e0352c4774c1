"""Parses and constrains values that a model writes without quotes, where only the schema tells 123 from "123"."""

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
    """Converts an unquoted value to JSON, and streams it once its type is known.

    JSON that fits the schema wins over a string.
    """

    def __init__(self, tool: Tool, schema: Any, write: Write) -> None:
        self._tool = tool
        self._schema = schema
        self._types = tool.types(schema)
        self._write = write
        self._held: list[str] = []
        self._held_length = 0
        self._first_visible = ""
        self._streaming_as: str | None = None

    def write(self, text: str) -> None:
        if self._streaming_as:
            self._write(_escaped(text) if self._streaming_as == "string" else text)
            return
        if not self._first_visible:
            # What comes after the longest scalar cannot count, wherever the text is split.
            start = text[: max(0, _LONGEST_SCALAR + 1 - self._held_length)]
            self._first_visible = start.lstrip(SPACES)[:1]
        self._held.append(text)
        self._held_length += len(text)
        longest_non_string = 0 if self._types == {"string"} else _LONGEST_SCALAR
        if _CONTAINERS.get(self._first_visible) in self._types:
            if "string" not in self._types:
                self._start_streaming("json")
        elif self._held_length > longest_non_string and "string" in self._types:
            self._start_streaming("string")

    def close(self) -> None:
        if not self._streaming_as:
            text = "".join(self._held).strip(SPACES)
            text = _PYTHON.get(text, text)
            if self._is_json(text):
                self._write(text)
                return
            self._start_streaming("string")
        if self._streaming_as == "string":
            self._write('"')

    def _start_streaming(self, kind: str) -> None:
        self._streaming_as = kind
        if kind == "string":
            self._write('"')
        self.write("".join(self._held).removeprefix("\n"))

    def _is_json(self, text: str) -> bool:
        try:
            value = json.loads(text)
            compact = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return False
        if "string" not in self._types:
            return True
        if type_of(value) not in self._types - {"string"}:
            return False
        return lark.fits(standalone(self._schema, self._tool.schema), compact)


def string_terminals(tool: Tool, schema: Any) -> list[str] | None:
    """Lists the strings that `schema` allows, as alternatives of a terminal. None means any text."""
    found = []
    for branch in branches(schema, tool.schema):
        listed = constants(branch)
        if listed is not None:
            found += [lark.literal(value) for value in listed if isinstance(value, str)]
        elif "string" in types_of(branch):
            limits = _string_limits(branch)
            if not limits:
                return None
            found.append(" & ".join(limits))
    return found


def json_rules(tool: Tool, schema: Any, json_rule: JsonRule) -> list[str]:
    """Lists the values other than strings that `schema` allows, as alternatives of a rule."""
    types = sorted(tool.types(schema) - {"string"})
    if not types:
        return []
    whole = standalone({"allOf": [schema, {"type": types}]}, tool.schema)
    words = [
        lark.literal(word)
        for word, text in _PYTHON.items()
        if type_of(json.loads(text)) in types and lark.fits(whole, text.encode())
    ]
    return [json_rule(whole), *words]


def _string_limits(branch: Schema) -> list[str]:
    """Lists the regular expressions that a string must match, for its length and for its pattern."""
    limits = []
    min_length = branch["minLength"] if type(branch.get("minLength")) is int else 0
    max_length = branch["maxLength"] if type(branch.get("maxLength")) is int else ""
    if min_length or max_length != "":
        limits.append(f"/(?s:.){{{min_length},{max_length}}}/")
    pattern = branch.get("pattern")
    if isinstance(pattern, str):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "(?s:.*)"
        if pattern.endswith("$") and not pattern.endswith("\\$"):
            pattern = pattern[:-1]
            after = ""
        inner = regex_to_lark(pattern.removeprefix("^"), "dw")
        limits.append(f"/{before}(?:{inner}){after}/")
    return limits


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
