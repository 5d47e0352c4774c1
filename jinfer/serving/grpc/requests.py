"""Converts the proto's requests to the input processor's arguments. The input processor checks their values."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinfer.errors import RequestError
from jinfer.options.sampling import Sampling
from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.serving.limits import MAX_BODY_BYTES
from jinfer.text import large_json
from jinfer.text.chat import Chat, Constraint

MAX_ITEMS = 1 << 16  # in a chat; the garbage collector walks them all while it holds the GIL

_MODES = {
    pb.ToolChoice.MODE_UNSPECIFIED: "auto",
    pb.ToolChoice.MODE_AUTO: "auto",
    pb.ToolChoice.MODE_NONE: "none",
    pb.ToolChoice.MODE_REQUIRED: "required",
}
_FORMATS = {
    pb.Reasoning.FORMAT_UNSPECIFIED: None,
    pb.Reasoning.FORMAT_SEPARATE: "deepseek",
    pb.Reasoning.FORMAT_INLINE: "none",
    pb.Reasoning.FORMAT_BOTH: "deepseek-legacy",
}


def is_too_large(request: Any) -> bool:
    """Checks the limit on a request without its images. gRPC itself enforces the limit that includes them."""
    excess = request.ByteSize() - MAX_BODY_BYTES
    messages = request.messages if excess > 0 and isinstance(request, pb.ChatRequest) else []
    return excess > sum(len(part.image.data) for message in messages for part in message.parts)


def read_sampling(message: pb.Sampling, defaults: Sampling) -> Sampling:
    return defaults.take(_given(message))


def read_prompt(request: pb.GenerateRequest) -> str | Sequence[int]:
    return request.token_ids.ids if request.HasField("token_ids") else request.text


def read_constraint(message: pb.Constraint) -> Constraint | None:
    return Constraint.of(_json(message.json_schema, "json_schema"), message.grammar)


def read_chat(request: pb.ChatRequest) -> Chat:
    items = len(request.tools) + sum(1 + len(message.parts) + len(message.tool_calls) for message in request.messages)
    if items > MAX_ITEMS:
        raise RequestError(f"the chat has {items:,} messages, parts, calls and tools, over the limit of {MAX_ITEMS:,}")
    given = _given(request)
    reasoning = _given(request.reasoning)
    return Chat(
        messages=[_message(message) for message in request.messages],
        tools=[_tool(tool) for tool in request.tools],
        tool_choice=_choice(request.tool_choice),
        parallel_tool_calls=given.get("parallel_tool_calls"),
        constraint=read_constraint(request.constraint),
        chat_template_kwargs=_json(request.chat_template_kwargs, "chat_template_kwargs"),
        reasoning=reasoning.get("enabled"),
        reasoning_effort=reasoning.get("effort"),
        reasoning_format=_known(_FORMATS, request.reasoning.format, "reasoning.format"),
        reasoning_budget=reasoning.get("budget"),
        reasoning_budget_message=reasoning.get("budget_message"),
        continue_final_message=given.get("continue_final_message"),
    )


def _message(message: pb.Message) -> dict[str, Any]:
    parts = [
        {"type": "image", "image": part.image.data} if part.HasField("image") else {"text": part.text}
        for part in message.parts
    ]
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    if message.content:
        parts.insert(0, {"text": message.content})
    strings = {name: value for name, value in _given(message).items() if isinstance(value, str)}
    return strings | {"content": parts, "tool_calls": calls}


def _tool(tool: pb.Tool) -> dict[str, Any]:
    function = _given(tool)
    if tool.parameters:
        function["parameters"] = _json(tool.parameters, f"the parameters of {tool.name[:80]!r}")
    return {"type": "function", "function": function}


def _choice(choice: pb.ToolChoice) -> Any:
    mode = _known(_MODES, choice.mode, "tool_choice.mode")
    if mode == "none" or not choice.names:
        return mode
    tools = [{"function": {"name": name}} for name in choice.names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def _given(message: Any) -> dict[str, Any]:
    """Gives the fields that are set, as plain Python values."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _known(names: Mapping[Any, Any], number: int, field: str) -> Any:
    if number not in names:
        raise RequestError(f"{field} has the unknown value {number}")
    return names[number]


def _json(text: str, field: str) -> Any:
    try:
        return large_json.loads(text) if text else None
    except ValueError as error:
        raise RequestError(f"{field} is not JSON: {error}") from None
    except RecursionError:
        raise RequestError(f"{field} is nested too deeply") from None
