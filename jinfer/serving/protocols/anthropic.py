"""Anthropic's Messages API."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jinfer.engine.request import PrefillEvent
from jinfer.frontend.input_processor import InputProcessor
from jinfer.serving.protocols.base import new_id
from jinfer.serving.protocols.content_blocks import ContentBlock, ContentBlockHandler
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import read_chat, read_constraint, read_sampling, skip_tool
from jinfer.text.chat import Chat
from jinfer.text.messages.legacy import result_content
from jinfer.text.messages.normalize import is_thinking
from jinfer.text.messages.parts import text_of

DEFAULT_MAX_TOKENS = 4096

# Claude Code changes this stamp with every request, which would void the prefix cache.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]*?\bcch=)\w+")
_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 501: "api_error", 503: "overloaded_error"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def parse_chat(body: Fields) -> Chat:
    body.require("messages", list)
    body.reject_unsupported(mcp_servers=([],), container=())
    system = [{"role": "system", "content": _STAMP.sub(r"\1fffff", text)} for text in _texts(body, "system")]
    output_config = body.get_object("output_config")
    choice = body.get_object("tool_choice")
    tools = list(_tools(body))
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    messages = [message for turn in body.get_objects("messages") for message in _messages(turn, schemas)]
    if output_config.get("format"):
        response_format = output_config.get_object("format")
    else:
        response_format = body.get_object("output_format")
    return read_chat(
        body,
        system + messages,
        read_constraint(body, response_format),
        tools=tools or None,
        tool_choice=_tool_choice(choice),
        parallel_tool_calls=False if choice.get("disable_parallel_tool_use", bool) else None,
        reasoning_effort=output_config.get("effort", str),
    )


def _texts(holder: Fields, name: str) -> list[str]:
    text = holder.get(name, str, list)
    if isinstance(text, str):
        return [text]
    return [text_of(block.values, block.path) for block in holder.get_objects(name)]


def _messages(turn: Fields, schemas: dict[str, Json]) -> Iterator[Json]:
    """Converts a turn to chat messages. Its tool results become messages of their own, before the rest of it."""
    role = turn.require("role", str)
    content = turn.require("content", str, list)
    if isinstance(content, str):
        yield {"role": role, "content": content}
        return
    calls = []
    parts = []
    has_results = False
    for block in turn.get_objects("content"):
        kind = block.require("type", str)
        if kind == "tool_result":
            has_results = True
            call_id = block.require("tool_use_id", str)
            yield {"role": "tool", "tool_call_id": call_id, "content": _tool_result(block)}
        elif kind == "tool_use" and role == "assistant":
            calls.append(_call(block, schemas))
        else:
            parts.append(_part(block))
    if parts or calls or not has_results:
        yield {"role": role, "content": parts, "tool_calls": calls}


def _tool_result(result: Fields) -> str | list[Json]:
    """Converts a tool result's content. Consecutive blocks of text are joined by line breaks."""
    content = result_content(result.get("content"))
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    given = map(_part, Fields({"content": content}, result.path).get_objects("content"))
    for is_text, run in itertools.groupby(given, lambda part: part["type"] == "text"):
        if is_text:
            parts.append({"type": "text", "text": "\n".join(part["text"] for part in run)})
        else:
            parts.extend(run)
    return parts


def _part(block: Fields) -> Json:
    if is_thinking(block.values):
        return block.values
    if block.get("type", str) != "image":
        return {"type": "text", "text": text_of(block.values, block.path)}
    source = block.get_object("source")
    key = "data" if source.require("type", str) == "base64" else "url"
    return {"type": "image", "image": source.get(key, str)}


def _call(block: Fields, schemas: dict[str, Json]) -> Json:
    name = block.require("name", str)
    arguments = _as_written(block.get("input", dict, default={}), schemas.get(name, {}))
    return {"id": block.require("id", str), "type": "function", "function": {"name": name, "arguments": arguments}}


def _as_written(arguments: Json, schema: Json) -> Json:
    """Restores a call's arguments to what the model most likely wrote, so that its reply stays cached.

    Claude Code sends each edit back with `replace_all` first, whether the model wrote it last or not at all.
    """
    properties = schema.get("properties")
    required = schema.get("required")
    if len(arguments) < 2 or not isinstance(properties, dict) or not isinstance(required, list):
        return arguments
    first, *others = arguments
    declared = properties.get(first)
    if not isinstance(declared, dict) or "default" not in declared:
        return arguments
    if first in required or first != list(properties)[-1]:
        return arguments
    order = others if arguments[first] == declared["default"] else [*others, first]
    return {name: arguments[name] for name in order}


def _tools(body: Fields) -> Iterator[Json]:
    for tool in body.get_objects("tools"):
        kind = tool.get("type", str, default="custom")
        if kind == "custom":
            yield _tool(tool)
        else:
            skip_tool(kind)


def _tool(tool: Fields) -> Json:
    function = {"name": tool.require("name", str), "description": tool.get("description", str, default="")}
    strict = tool.get("strict", bool)
    function["parameters"] = tool.require("input_schema", dict)
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _tool_choice(choice: Fields) -> str | Json:
    kind = choice.one_of("type", "auto", "any", "tool", "none", default="auto")
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.require("name", str)}}
    return "required" if kind == "any" else kind


def error_body(error: Json) -> Json:
    """Converts an error object to Anthropic's shape."""
    details = error | {"type": _ERROR_TYPES.get(error["code"], error["type"])}
    if "n_ctx" in error:  # Claude Code knows an overflow by these words
        overflow = f"prompt is too long: {error['n_prompt_tokens']} tokens > {error['n_ctx'] - 1} maximum"
        details |= {"type": "invalid_request_error", "message": f"{overflow}; {error['message']}"}
    return {"type": "error", "error": details}


class MessagesHandler(ContentBlockHandler):
    """Serves /v1/messages."""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        body.reject_unsupported(n_probs=(0,))
        sampling = read_sampling(input_processor, body, stop=body.get("stop_sequences", list))
        if sampling.max_tokens < 0 and body.get("max_tokens") is None:
            sampling = dataclasses.replace(sampling, max_tokens=DEFAULT_MAX_TOKENS)
        self.prepare(parse_chat(body), sampling)
        self._id = new_id("msg_")
        self._started = False

    def progress_events(self, index: int, event: PrefillEvent) -> Iterable[Json]:
        """Sends `message_start`, which waits for a slot, since only then is it known how much is cached."""
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message(_usage(event.total, event.cached, 0))}

    def block_start_events(self, block: ContentBlock) -> Iterable[Json]:
        yield self._event("content_block_start", content_block=_content(block))

    def block_delta_events(self, block: ContentBlock, piece: str) -> Iterable[Json]:
        kind, key = _DELTAS[block.kind]
        yield self._event("content_block_delta", delta={"type": kind, key: piece})

    def block_stop_events(self, block: ContentBlock) -> Iterable[Json]:
        if block.kind == "thinking":
            yield self._event("content_block_delta", delta={"type": "signature_delta", "signature": ""})
        yield self._event("content_block_stop")

    def end_events(self) -> Iterable[Json]:
        message = self.full_response()
        end = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        yield {"type": "message_delta", "delta": end, "usage": message["usage"]}
        yield {"type": "message_stop"}

    def full_response(self) -> Json:
        (reply,) = self.replies
        usage = _usage(reply.usage.prompt_tokens, reply.usage.cached_tokens, reply.usage.completion_tokens)
        by_string = reply.stop_string and reply.finish_reason == "stop"
        return self._message(usage) | {
            "content": [_content(block) for block in self.blocks],
            "stop_reason": "stop_sequence" if by_string else _STOP_REASONS[reply.finish_reason],
            "stop_sequence": reply.stop_string if by_string else None,
        }

    def error_event(self, error: Json) -> Json:
        return error_body(error)

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": kind, "index": len(self.blocks) - 1} | fields

    def _message(self, usage: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}


def _usage(prompt: int, cached: int, output: int) -> Json:
    return {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": output}


def _content(block: ContentBlock) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):  # the call has only begun, or was cut short
        return {}
