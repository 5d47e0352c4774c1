"""Converts the tools of OpenAI's Responses API to the plain functions that chat templates know."""

import collections
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import skip_tool

DEFAULT_NAMESPACE = "functions"

Key = tuple[str, str]  # a tool's namespace and name


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the client knows it."""

    kind: str
    name: str
    namespace: str | None
    details: Json  # the function's fields other than its name

    def call(self, arguments: str) -> Json:
        """Gives the fields of the output item that calls it."""
        if self.kind == "tool_search":
            return {"type": "tool_search_call", "execution": "client", "arguments": _parsed(arguments)}
        names = {"name": self.name}
        if self.namespace:
            names["namespace"] = self.namespace
        if self.kind == "custom":
            return {"type": "custom_tool_call", "input": _parsed(arguments).get("input", "")} | names
        return {"type": "function_call", "arguments": arguments} | names


class ResponsesTools:
    """Holds the tools of a request's `tools` and of its input items.

    The model knows a tool by its own name, or as `namespace.name` if several have that name.
    """

    def __init__(self, body: Fields, items: Iterable[Fields]) -> None:
        self._declared: dict[Key, DeclaredTool] = {}
        self._add(body.get_objects("tools"))
        for item in items:
            if item.get("type") in ("additional_tools", "tool_search_output"):
                self._add(item.get_objects("tools"))
            elif item.get("type") == "configuration_update":
                self._update(item.get_object("tools"))
        self._uses = collections.Counter(name for _, name in self._declared)
        self.by_name = {self._name(key): tool for key, tool in self._declared.items()}

    def functions(self) -> list[Json]:
        """Lists the tools in the shape of chat completions."""
        return [{"type": "function", "function": {"name": name} | tool.details} for name, tool in self.by_name.items()]

    def name_of(self, reference: Fields) -> str:
        """Gives the model's name for the tool that a call or a choice names."""
        return self._name(_key(reference.get("namespace", str), reference.require("name", str)))

    def _name(self, key: Key) -> str:
        namespace, name = key
        return name if namespace == DEFAULT_NAMESPACE or self._uses[name] < 2 else f"{namespace}.{name}"

    def _add(self, tools: list[Fields]) -> None:
        for tool in tools:
            for each in _unpacked(tool):
                self._declared[_key(each.namespace, each.name)] = each

    def _update(self, update: Fields) -> None:
        if "replace" in update.values:
            self._declared.clear()
        for reference in update.get_objects("remove"):
            name = reference.get("name", str, default=reference.get("type", str))
            if reference.get("type") == "namespace":
                self._declared = {key: tool for key, tool in self._declared.items() if tool.namespace != name}
            else:
                self._declared.pop(_key(reference.get("namespace", str), name), None)
        self._add(update.get_objects("replace") + update.get_objects("add"))


def _key(namespace: str | None, name: str) -> Key:
    return namespace or DEFAULT_NAMESPACE, name


def _unpacked(tool: Fields) -> Iterator[DeclaredTool]:
    if tool.require("type", str) != "namespace":
        yield from _declared(tool, None, "")
        return
    namespace = tool.require("name", str)
    label = "" if namespace == DEFAULT_NAMESPACE else f"In the namespace {namespace}."
    about = tool.get("description", str, default="")
    for member in tool.get_objects("tools"):
        yield from _declared(member, namespace, f"{label} {about}".strip())
        about = ""  # it can be long, so only the first member has it


def _declared(tool: Fields, namespace: str | None, preface: str) -> Iterator[DeclaredTool]:
    kind = tool.require("type", str)
    if kind == "tool_search" and tool.get("execution") == "client":
        name = kind
    elif kind in ("function", "custom"):
        name = tool.require("name", str)
    else:
        skip_tool(kind)
        return
    details: Json = {key: tool.values[key] for key in ("description", "parameters", "strict") if key in tool.values}
    if preface:
        details["description"] = f"{preface}\n{tool.get('description', str, default='')}".strip()
    if kind == "custom":
        details["parameters"] = _input_schema(tool.get_object("format"))
    yield DeclaredTool(kind, name, namespace, details)


def _input_schema(input_format: Fields) -> Json:
    """Gives the parameters of a custom tool. It takes one text, which becomes the function's only argument."""
    description = "The tool's whole input, as raw text."
    if input_format.get("type") == "grammar":
        syntax = input_format.require("syntax", str)
        description += f" It must fit this {syntax} grammar:\n{input_format.require('definition', str)}"
    properties = {"input": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["input"]}


def _parsed(arguments: str) -> Json:
    try:
        parsed = json.loads(arguments)
    except (ValueError, RecursionError):  # the call has only begun, or was cut short
        return {}
    return parsed if isinstance(parsed, dict) else {}
