"""Converts the older and looser shapes of tool calls and results that clients keep in their histories."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinfer.errors import RequestError
from jinfer.text import large_json
from jinfer.text.messages.parts import TEXT_TYPES, is_image


def with_standard_tool_messages(messages: Sequence[Any]) -> list[Any]:
    """Copies a conversation with `function_call` as `tool_calls`, and the role `function` as `tool`.

    The content of each result becomes text or parts. Whatever is not a message is left for the caller to refuse.
    """
    converted = []
    call_id = None
    for index, given in enumerate(messages):
        if not isinstance(given, Mapping):
            converted.append(given)
            continue
        message = dict(given)
        if isinstance(message.get("function_call"), Mapping) and not message.get("tool_calls"):
            call_id = f"{index:09}"  # the same at every turn, and as long as Mistral's templates demand
            message["tool_calls"] = [{"id": call_id, "type": "function", "function": message.pop("function_call")}]
        if message.get("role") == "function":
            message["role"] = "tool"
            message.setdefault("tool_call_id", call_id)
        if message.get("role") == "tool":
            message["content"] = result_content(message.get("content"))
        converted.append(message)
    return converted


def result_content(content: object) -> str | list[Any] | None:
    """Returns a tool's result as text or as a list of parts. Any other value becomes its JSON text."""
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and (not content or any(map(_is_part, content))):
        return [each if _is_part(each) else {"type": "text", "text": _json(each)} for each in content]
    if isinstance(content, Mapping) and (is_image(content) or content.get("type") in TEXT_TYPES) and _is_part(content):
        return [content]
    return _json(content)


def _is_part(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    kind = value.get("type", "text")
    return isinstance(value.get("text") if kind in TEXT_TYPES else kind, str)


def _json(value: object) -> str:
    try:
        return large_json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a tool's result cannot be written as JSON: {str(error)[:200]}") from None
