"""Writes the grammar of a JSON value whose objects take their properties in any order.

llguidance's own compiler fixes the order, so it gets only the parts that have no properties, or that are too complex.
"""

import functools
import json
from collections import deque
from typing import Any

from jinfer.errors import RequestError
from jinfer.text.grammar import lark
from jinfer.text.schemas import Schema, exact_branches, mentions, standalone, types_of

MAX_RULE_BYTES = 1 << 20  # for one value

TERMINALS = [
    f"SPACE: /{lark.SPACE}/",
    'COLON: ":" SPACE?',
    'COMMA: "," SPACE?',
    'OPEN: "{" SPACE?',
    'END: SPACE? "}"',
    'OPEN_LIST: "[" SPACE?',
    'END_LIST: SPACE? "]"',
    r'KEY: /"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/',  # one spelling for each key, so none can come twice in disguise
]
_COMPLEX = {"const", "enum", "patternProperties", "minProperties", "maxProperties", "prefixItems", "additionalItems"}


def quoted(key: str) -> str:
    return lark.literal(json.dumps(key, ensure_ascii=False))


class UnorderedJson:
    """Collects the `rules` that its values need, under names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.rules: list[str] = []
        self._prefix = prefix
        self._size = 0
        self._names: dict[str, str] = {}
        self._pending: deque[tuple[str, Any]] = deque()
        self._root: Schema = {}

    def value(self, schema: Schema) -> str:
        """Returns the rule for a schema that stands alone and that llguidance has compiled."""
        self._root = schema
        start = self._name(schema)
        while self._pending:
            name, part = self._pending.popleft()
            self._add(f"{name}: {self._body(name, part)}")
        return start

    def _name(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            self._names[key] = f"{self._prefix}_{len(self._names)}"
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _add(self, rule: str) -> None:
        self.rules.append(rule)
        self._size += len(rule)
        if self._size > MAX_RULE_BYTES:
            raise RequestError(f"a value's grammar is over the limit of {MAX_RULE_BYTES:,} bytes")

    def _body(self, name: str, schema: Any) -> str:
        alternatives = exact_branches(schema, self._root) if mentions(schema, "properties", "$ref") else None
        if not alternatives:
            return self._ordered(schema)
        choices = []
        for index, branch in enumerate(alternatives):
            choices += self._choices(f"{name}_{index}", branch)
        return " | ".join(choices)

    def _choices(self, name: str, branch: Schema) -> list[str]:
        if branch.keys() & _COMPLEX:
            return [self._ordered(branch)]
        types = types_of(branch)
        choices = []
        if "object" in types and len({*branch.get("properties", ()), *branch["required"]}) <= lark.MAX_UNORDERED:
            types.remove("object")
            choices.append(self._object(name, branch))
            branch = {key: value for key, value in branch.items() if key not in ("properties", "additionalProperties")}
        if "array" in types and isinstance(branch.get("items"), dict) and branch.get("maxItems") != 0:
            types.remove("array")
            choices.append(self._array(branch))
            branch = {key: value for key, value in branch.items() if key != "items"}
        if types:
            choices.append(self._ordered(branch | {"type": sorted(types)}))
        return choices

    def _object(self, name: str, branch: Schema) -> str:
        others = branch.get("additionalProperties", True)
        required = dict.fromkeys(branch["required"], others)
        properties = required | branch.get("properties", {})  # the required ones come first

        def entry(key: str, schema: Any, state: str) -> str:
            return f"{key} COLON {self._name(schema)} {name}_after::{state}"

        allowed = {key: schema for key, schema in properties.items() if schema is not False or key in required}
        entries = lark.in_any_order(functools.partial(entry, quoted(key), schema) for key, schema in allowed.items())
        more = lark.unless_all(len(allowed))
        if others is not False:
            unlisted = f" & ~{lark.any_of(map(quoted, properties))}" if properties else ""
            self._add(f"{name.upper()}_OTHER: KEY{unlisted}")
            entries.append(entry(f"{name.upper()}_OTHER", others, "_"))
            more = ""
        if not entries:
            return "OPEN END"
        self._add(f"{name}_next::_: {' | '.join(entries)}")
        self._add(f"{name}_after::_: COMMA {name}_next::_ {more} | END {lark.if_all(len(required))}")
        return f"OPEN {name}_next::0" + ("" if required else " | OPEN END")

    def _array(self, branch: Schema) -> str:
        item = self._name(branch["items"])
        min_items = int(branch.get("minItems", 0))
        max_items = branch.get("maxItems")
        min_further = max(min_items - 1, 0)
        max_further = "" if max_items is None else int(max_items) - 1
        items = item if max_items == 1 else f"{item} (COMMA {item}){{{min_further},{max_further}}}"
        empty = "" if min_items else " | OPEN_LIST END_LIST"
        return f"OPEN_LIST {items} END_LIST{empty}"

    def _ordered(self, schema: Any) -> str:
        return lark.json_value(standalone(schema, self._root))
