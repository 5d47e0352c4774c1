"""Checks a conversation and puts it in the form that chat templates expect."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinfer.errors import RequestError
from jinfer.text.history import in_call_order, with_one_opening
from jinfer.text.schemas import MAX_DEPTH, depth

ROLES = ("system", "developer", "user", "assistant", "tool")
PICTURE = f"[picture{secrets.token_hex(16)}]"  # a picture's place in text; random, so that nobody can type it

_PICTURE_TYPES = ("image_url", "image")
_SOURCE_KEYS = ("image_url", "image", "url", "path")  # OpenAI's, then those of transformers
_REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")


def normalize(messages: Sequence[Mapping[str, Any]], other_roles: Collection[str] = ()) -> list[dict[str, Any]]:
    """Checks `messages`, and copies them with content that is a string, in which each picture is PICTURE.

    The system messages at the start become one, and tool results take the order of their calls.
    """
    if not isinstance(messages, list | tuple):
        raise RequestError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise RequestError("messages is empty")
    checked = {id(each): _message(each, f"messages[{index}]", other_roles) for index, each in enumerate(messages)}
    ordered = [checked.get(id(message), message) for message in in_call_order(messages)]
    return [dict(message) for message in with_one_opening(ordered)]


def picture_sources(messages: Sequence[Mapping[str, Any]]) -> list[object]:
    """What stands behind each PICTURE of `normalize(messages)`, in order."""
    contents = (message.get("content") for message in in_call_order(messages))
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    return [source_of(part) for part in parts if is_picture(part)]


def reasoning_of(message: Mapping[str, Any]) -> str | None:
    """Reads an assistant message's thinking, under whichever name its client has for it."""
    for key in _REASONING_KEYS:
        if message.get(key) and isinstance(message[key], str):
            return message[key]
    details = message.get("reasoning_details")
    if not isinstance(details, list | tuple):
        return None
    texts = (detail.get("text") or detail.get("summary") for detail in details if isinstance(detail, Mapping))
    return "".join(text for text in texts if isinstance(text, str)) or None


def is_picture(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PICTURE_TYPES


def source_of(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def as_parts(content: str) -> list[dict[str, str]]:
    """Normalized content as the typed parts that templates for pictures take."""
    parts = [part for text in content.split(PICTURE) for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""]


def _message(message: object, where: str, other_roles: Collection[str]) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be a mapping with a role and content, not {type(message).__name__}")
    if not isinstance(role := message.get("role"), str):
        raise RequestError(f"{where} needs a role, one of {', '.join(ROLES)}")
    if role not in ROLES and role not in other_roles:
        raise RequestError(f"{where} has the unknown role {role[:80]!r}; the known ones are {', '.join(ROLES)}")
    if "content" not in message and role != "assistant":
        raise RequestError(f"{where} has no content")
    # Templates ask whether a key is there, while clients send null or [] for what is not.
    result = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    result["role"] = "system" if role == "developer" else role
    result["content"] = _text(message.get("content"), f"{where}.content")
    if result["role"] == "system" and PICTURE in result["content"]:
        raise RequestError("a system message cannot hold an image; put it in a user message")
    result.pop("reasoning_content", None)
    if role == "assistant" and (reasoning := reasoning_of(message)):
        result["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise RequestError(f"{where}.tool_calls must be a list of mappings")
        result["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return result


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string, null or a list of parts, not {type(content).__name__}")
    return "".join(_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part(part: object, where: str) -> str:
    if is_picture(part):
        return PICTURE
    if isinstance(part, Mapping) and (kind := part.get("type", "text")) != "text":
        raise RequestError(f"{where} is of type {str(kind)[:80]!r}, and only text, image_url and image are supported")
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise RequestError(
            f'{where} must be a text part, such as {{"type": "text", "text": "Hi"}}, or a part of type "image"'
        )
    return part["text"]


def _call(call: Mapping[str, Any], where: str) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'{where} must be {{"function": {{"name": ..., "arguments": ...}}}}')
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments") or {})}}


def _arguments(given: object) -> Mapping[str, Any]:
    """Clients send JSON text, and templates want a mapping. A call that was cut short must not fail later turns."""
    if isinstance(given, Mapping):
        return given
    try:
        parsed = json.loads(given) if isinstance(given, str) else None
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) and depth(parsed) <= MAX_DEPTH else {"arguments": given}
