"""Converts the input items of OpenAI's Responses API to a chat."""

from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import read_chat, read_constraint
from jinfer.serving.protocols.responses_tools import ResponsesTools
from jinfer.text import large_json
from jinfer.text.chat import Chat
from jinfer.text.messages.legacy import result_content
from jinfer.text.messages.parts import left_out, text_of

_SETTINGS = "additional_tools", "configuration_update"  # items that change the request, and are no message


def parse_chat(body: Fields) -> Chat:
    return read_input(body)[0]


def read_input(body: Fields) -> tuple[Chat, ResponsesTools]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if name in body.values:
            raise body.error(name, "is not supported, since nothing is stored; send the whole conversation as input")
    body.reject_unsupported(background=(False,))
    given = body.require("input", str, list)
    items = [Fields({"role": "user", "content": given})] if isinstance(given, str) else body.get_objects("input")
    tools = ResponsesTools(body, items)
    instructions = body.get("instructions", str)
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    response_format = body.get_object("text").get_object("format")
    effort = None
    for item in items:
        kind = item.get("type", str, default="message")
        if kind not in _SETTINGS:
            _add(messages, kind, item, tools)
        elif kind == "configuration_update":
            effort = item.get_object("reasoning").get("effort", str, default=effort)
            if item.get_object("text").get("format"):
                response_format = item.get_object("text").get_object("format")
    choice = body.get("tool_choice", str, dict)
    chat = read_chat(
        body,
        messages,
        read_constraint(body, response_format),
        tools=tools.functions() or None,
        tool_choice=_tool_choice(body.get_object("tool_choice"), tools) if isinstance(choice, dict) else choice,
        reasoning_effort=effort,
    )
    return chat, tools


def _add(messages: list[Json], kind: str, item: Fields, tools: ResponsesTools) -> None:
    """Adds an item to the conversation. An assistant's thinking, text and calls are together one message."""
    if kind == "message" and item.require("role", str) != "assistant":
        messages.append({"role": item.get("role"), "content": _parts(item, "content")})
    elif kind == "message":
        _assistant(messages)["content"] += _text(item, "content")
    elif kind == "reasoning":
        _assistant(messages)["reasoning_content"] += _text(item, "content") or _text(item, "summary")
    elif kind.endswith("_call") and "call_id" in item.values:
        call = {"id": item.require("call_id", str), "type": "function", "function": _function(kind, item, tools)}
        _assistant(messages)["tool_calls"].append(call)
    elif kind.endswith("_output"):
        messages.append({"role": "tool", "tool_call_id": item.get("call_id", str), "content": _output(kind, item)})
    elif isinstance(item.get("content"), str | list):
        messages.append({"role": "user", "content": _parts(item, "content")})
    else:
        messages.append({"role": "system", "content": left_out(f"the {kind[:40]} item")})


def _assistant(messages: list[Json]) -> Json:
    """Returns the final message if it is the assistant's, and otherwise adds one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
    return messages[-1]


def _function(kind: str, item: Fields, tools: ResponsesTools) -> Json:
    if kind == "function_call":
        return {"name": tools.name_of(item), "arguments": item.get("arguments", str, dict)}
    if kind == "custom_tool_call":
        return {"name": tools.name_of(item), "arguments": {"input": item.get("input", str, default="")}}
    return {"name": kind.removesuffix("_call"), "arguments": item.first_of("arguments", "action", "operation")}


def _output(kind: str, item: Fields) -> str | list[Json]:
    if kind == "tool_search_output":
        found = ResponsesTools(item, []).by_name
        return "These tools are now available: " + ", ".join(found) if found else "No tool was found."
    if kind == "shell_call_output":
        return large_json.dumps(item.get("output"), ensure_ascii=False)
    output = item.get("output")
    if isinstance(output, dict) and output.get("type") in ("input_image", "input_file", "computer_screenshot"):
        return [_part(item.get_object("output"))]
    return _parts(Fields({"output": result_content(output)}, item.path), "output")


def _text(item: Fields, name: str) -> str:
    content = item.get(name, str, list)
    if isinstance(content, str):
        return content
    return "".join(text_of(part.values, part.path) for part in item.get_objects(name))


def _parts(item: Fields, name: str) -> str | list[Json]:
    content = item.get(name, str, list)
    return content if isinstance(content, str) else list(map(_part, item.get_objects(name)))


def _part(part: Fields) -> Json:
    if part.get("type") == "input_image" and "image_url" in part.values:
        return {"type": "image_url", "image_url": part.require("image_url", str, dict)}
    return {"type": "text", "text": text_of(part.values, part.path)}


def _tool_choice(choice: Fields, tools: ResponsesTools) -> Json:
    def named(reference: Fields) -> Json:
        return {"type": "function", "function": {"name": tools.name_of(reference)}}

    if choice.one_of("type", "function", "custom", "allowed_tools") != "allowed_tools":
        return named(choice)
    listed = [named(each) for each in choice.get_objects("tools") if each.get("type") in ("function", "custom")]
    allowed = {"mode": choice.get("mode", str, default="auto"), "tools": listed}
    return {"type": "allowed_tools", "allowed_tools": allowed}
