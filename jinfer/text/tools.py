"""The tools that a request offers, and which of them the model may or must call."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from jinfer.errors import RequestError
from jinfer.text.schemas import Schema, branches, plain_json, types_of

MAX_TOOLS = 1024
MAX_ARGUMENTS = 8192  # of all tools together
_NAME = re.compile(r'[^\s\x00-\x1f<>"\\]{1,128}')
_CHOICES = 'auto, none, required, {"type": "function", "function": {"name": ...}} or of the type allowed_tools'


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    schema: Schema  # of its arguments
    strict: bool = False  # a schema that cannot be enforced is an error

    @cached_property
    def required(self) -> list[str]:
        """The arguments that every alternative of the schema needs."""
        if not self._branches:
            return []
        first, *others = ([key for key in branch["required"] if isinstance(key, str)] for branch in self._branches)
        common = set(first).intersection(*others)
        return [key for key in dict.fromkeys(first) if key in common]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The schema of each named argument. The required ones come first."""
        found: dict[str, list[Any]] = {key: [] for key in self.required}
        for branch in self._branches:
            for key, schema in _mapping(branch.get("properties")).items():
                found.setdefault(key, []).append(schema)
        return {key: each[0] if len(each) == 1 else {"anyOf": each or [{}]} for key, each in found.items()}

    @cached_property
    def others(self) -> Any:
        """The schema of arguments with other names, or None. A list of properties shuts those out unless it says so."""
        for branch in self._branches:
            closed = "properties" in branch and "patternProperties" not in branch
            others = branch.get("additionalProperties", not closed)
            if others is not False:
                return others
        return None

    @cached_property
    def is_plain(self) -> bool:
        """Whether `arguments` and `required` say all that the schema does."""
        counted = any(branch.keys() & {"minProperties", "maxProperties"} for branch in self._branches)
        return len(self._branches) == 1 and self.others is None and not counted

    def types(self, schema: Any) -> set[str]:
        return set().union(*map(types_of, branches(schema, self.schema)))

    @cached_property
    def _branches(self) -> list[Schema]:
        return branches(self.schema, self.schema)


@dataclass(frozen=True)
class ToolSet:
    """A request's tools, with its tool choice applied."""

    offered: list[Any]  # as the request has them, for the prompt
    callable: dict[str, Tool]
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Any, choice: Any = None, parallel: Any = None) -> Self:
        """Reads `tools`, `tool_choice` and `parallel_tool_calls`, as OpenAI's API has them."""
        if not isinstance(tools, list | tuple | None):
            raise RequestError(f"tools must be a list, not {type(tools).__name__}")
        if len(tools or ()) > MAX_TOOLS:
            raise RequestError(f"{len(tools or ()):,} tools are over the limit of {MAX_TOOLS:,}")
        if not isinstance(parallel, bool | None):
            raise RequestError(f"parallel_tool_calls must be true or false, not {parallel!r:.80}")
        offered = plain_json(tools or [], "tools")
        known: dict[str, Tool] = {}
        for index, entry in enumerate(offered):
            tool = _tool(entry, f"tools[{index}]")
            if tool.name in known:
                raise RequestError(f"two tools are named {tool.name!r}")
            known[tool.name] = tool
        if any(count > MAX_ARGUMENTS for count in itertools.accumulate(len(tool.arguments) for tool in known.values())):
            raise RequestError(f"the tools have more than the limit of {MAX_ARGUMENTS:,} arguments")

        mode, names = _choice(choice, list(known))
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools")
        if mode != "auto" and not names:
            raise RequestError("tool_choice asks for a call, but there are no tools")
        chosen = {name: known[name] for name in names}
        return cls(offered, chosen, required=mode != "auto", parallel=mode != "one" and parallel is not False)


def _tool(entry: Any, where: str) -> Tool:
    function = _function(entry)
    if _mapping(entry).get("type", "function") != "function" or not function:
        raise RequestError(f'{where} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}')
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(f"{where} needs a name of 1 to 128 characters, without spaces, quotes, <, > or \\")
    schema = function.get("parameters")
    if not isinstance(schema, dict | None):
        raise RequestError(f"the parameters of {where} must be a JSON schema, not {type(schema).__name__}")
    return Tool(name, schema or {"properties": {}}, strict=function.get("strict") is True)


def _choice(choice: Any, names: list[str]) -> tuple[str, list[Any]]:
    """Reads a tool choice. Returns its mode (auto, required, or one for exactly one call) and the callable names."""
    if choice == "none":
        return "auto", []
    if choice in (None, "auto", "required"):
        return choice or "auto", names
    kind = _mapping(choice).get("type")
    allowed = _mapping(_mapping(choice).get("allowed_tools"))
    if kind == "function" and _function(choice):
        return "one", [_function(choice).get("name")]
    if kind == "allowed_tools" and allowed.get("mode") in ("auto", "required") and type(allowed.get("tools")) is list:
        return allowed["mode"], [_function(entry).get("name") for entry in allowed["tools"]]
    raise RequestError(f"tool_choice must be {_CHOICES}, not {choice!r:.80}")


def _function(entry: Any) -> Mapping[str, Any]:
    return _mapping(_mapping(entry).get("function"))


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
