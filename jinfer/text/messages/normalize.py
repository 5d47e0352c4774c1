"""Checks a conversation and puts it in the form that chat templates expect."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jinfer.errors import RequestError
from jinfer.text import large_json
from jinfer.text.messages.history import in_call_order, with_one_system_prompt
from jinfer.text.messages.legacy import with_standard_tool_messages
from jinfer.text.messages.parts import TEXT_TYPES, is_image, left_out, text_of
from jinfer.text.schemas import MAX_DEPTH, depth

ROLES = ("system", "developer", "user", "assistant", "tool")
IMAGE = f"[image{secrets.token_hex(16)}]"  # an image's place in text; random, so that nobody can type it

_SYSTEM_ROLES = ("system", "developer")
_THINKING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_MEDIA_CAPTIONS = ("", "Attached media from tool result:")  # Cline's and opencode's


def normalize(
    messages: Sequence[Mapping[str, Any]], other_roles: Collection[str] = (), separator: str = ""
) -> list[dict[str, Any]]:
    """Checks `messages`, and copies them with content that is a string, in which each image is IMAGE.

    The system messages at the start become one, and tool results take the order of their calls. `separator` goes
    between neighbouring text parts, except the assistant's, which must stay as the model wrote them.
    """
    messages = read_messages(messages, other_roles)
    checked = {id(each): _message(each, f"messages[{index}]", separator) for index, each in enumerate(messages)}
    ordered = [checked.get(id(message), message) for message in in_call_order(messages)]
    return [dict(message) for message in with_one_system_prompt(ordered)]


def read_messages(messages: object, other_roles: Collection[str] = ()) -> list[Mapping[str, Any]]:
    """Checks each message's role and shape, and returns the messages with calls and results in the standard form."""
    if not isinstance(messages, list | tuple):
        raise RequestError(f"messages must be a list, not {type(messages).__name__}")
    if not messages:
        raise RequestError("messages is empty")
    messages = with_standard_tool_messages(messages)
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise RequestError(f"{where} must be a mapping with a role and content, not {type(message).__name__}")
        role = message.get("role")
        if not isinstance(role, str):
            raise RequestError(f"{where} needs a role, one of {', '.join(ROLES)}")
        if role not in ROLES and role not in other_roles:
            raise RequestError(f"{where} has the unknown role {role[:80]!r}; the known ones are {', '.join(ROLES)}")
        if "content" not in message and role not in ("assistant", "tool"):
            raise RequestError(f"{where} has no content")
        calls = message.get("tool_calls") or ()
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise RequestError(f"{where}.tool_calls must be a list of mappings")
    return messages


def image_parts(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Lists the part behind each IMAGE of `normalize(messages)`, in order."""
    contents = (each.get("content") for each in in_call_order(messages) if each["role"] not in _SYSTEM_ROLES)
    return [part for content in contents if isinstance(content, list | tuple) for part in content if is_image(part)]


def with_notes(messages: Sequence[Mapping[str, Any]], notes: Mapping[int, str]) -> list[Mapping[str, Any]]:
    """Copies `messages` with text in place of the parts whose `id` is a key of `notes`."""

    def noted(message: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(message.get("content"), list | tuple):
            return message
        parts = [{"text": notes[id(part)]} if id(part) in notes else part for part in message["content"]]
        return {**message, "content": parts}

    return list(map(noted, messages))


def reasoning_of(message: Mapping[str, Any]) -> str | None:
    """Reads an assistant message's thinking, under whichever name its client has for it."""
    for key in _REASONING_KEYS:
        if message.get(key) and isinstance(message[key], str):
            return message[key]
    for key in ("reasoning_details", "content"):
        if isinstance(message.get(key), list | tuple):
            parts = [part for part in message[key] if key != "content" or is_thinking(part)]
            thinking = "".join(_thinking_text(part) for part in parts if isinstance(part, Mapping))
            if thinking:
                return thinking
    return None


def _thinking_text(part: Mapping[str, Any]) -> str:
    texts = (part.get(key) for key in ("thinking", "text", "summary"))
    return next((text for text in texts if isinstance(text, str)), "")


def is_from_agent(message: Mapping[str, Any]) -> bool:
    """Tells whether a normalized user message after a tool's result holds nothing that the user wrote.

    A result in chat completions cannot hold an image, so agents send it in such a message. Claude Code sends reminders.
    """
    if message["role"] != "user":
        return False
    *reminders, rest = message["content"].replace(IMAGE, "").split("</system-reminder>")
    only_reminders = all(reminder.lstrip().startswith("<system-reminder>") for reminder in reminders)
    return only_reminders and rest.strip() in _MEDIA_CAPTIONS


def as_parts(content: str) -> list[dict[str, str]]:
    """Splits normalized content into the typed parts that templates for images take."""
    parts = [part for text in content.split(IMAGE) for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""]


def _message(message: Mapping[str, Any], where: str, separator: str) -> dict[str, Any]:
    role = message["role"]
    # Templates ask whether a key is there, while clients send null or [] for what is not.
    result = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    result["role"] = "system" if role == "developer" else role
    result["content"] = _text(message.get("content"), role, f"{where}.content", separator)
    result.pop("reasoning_content", None)
    reasoning = reasoning_of(message) if role == "assistant" else None
    if reasoning:
        result["reasoning_content"] = reasoning
    calls = message.get("tool_calls")
    if calls:
        result["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return result


def _text(content: object, role: str, where: str, separator: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string, null or a list of parts, not {type(content).__name__}")
    pieces = []
    follows_text = False
    for index, part in enumerate(content):
        piece = _part(part, role, f"{where}[{index}]")
        is_text = role != "assistant" and part.get("type") in TEXT_TYPES
        pieces.append(separator + piece if is_text and follows_text else piece)
        follows_text = is_text and (follows_text or bool(piece))
    return "".join(pieces)


def _part(part: object, role: str, where: str) -> str:
    if is_image(part):
        return left_out("an image", "a system message cannot hold one") if role in _SYSTEM_ROLES else IMAGE
    if role == "assistant" and is_thinking(part):
        return ""
    return text_of(part, where)


def is_thinking(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _THINKING_TYPES


def _call(call: Mapping[str, Any], where: str) -> dict[str, Any]:
    function = call.get("function", call)
    custom = call.get("custom")
    if isinstance(custom, Mapping):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f'{where} must be {{"function": {{"name": ..., "arguments": ...}}}}')
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments") or {})}}


def _arguments(given: object) -> Mapping[str, Any]:
    """Parses a call's arguments. Clients send JSON text, and templates want a mapping.

    A call that was cut short must not fail later turns, so text that does not parse becomes one argument.
    """
    if isinstance(given, Mapping):
        return given
    try:
        parsed = large_json.loads(given) if isinstance(given, str) else None
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) and depth(parsed) <= MAX_DEPTH else {"arguments": given}
