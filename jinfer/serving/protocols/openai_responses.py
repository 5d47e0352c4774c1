"""OpenAI's Responses API, without stored state."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from jinfer.engine.request import PrefillEvent
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta
from jinfer.serving.protocols.base import new_id
from jinfer.serving.protocols.choices import report_logprobs, report_progress, report_timings
from jinfer.serving.protocols.content_blocks import ContentBlock, ContentBlockHandler
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import read_sampling
from jinfer.serving.protocols.responses_input import read_input
from jinfer.serving.protocols.responses_tools import DeclaredTool

# By the kind of a content block:
_ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesHandler(ContentBlockHandler):
    """Serves /v1/responses. Each content block is one output item."""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        included = "message.output_text.logprobs" in body.get("include", list, default=[])
        top = body.get("top_logprobs", int) or None
        if included and top is None:
            top = 0
        chat, tools = read_input(body)
        self._tools = tools.by_name
        self._return_progress = body.get("return_progress", bool, default=False)
        self._timings_per_token = body.get("timings_per_token", bool, default=False)
        self.prepare(chat, read_sampling(input_processor, body, logprobs=top))
        self._echoed = {
            "instructions": body.get("instructions"),
            "tools": body.get("tools", default=[]),
            "tool_choice": body.get("tool_choice", default="auto"),
            "parallel_tool_calls": body.get("parallel_tool_calls", default=True),
        }
        self._id = new_id("")
        self._sequence_numbers = itertools.count()
        self._items: list[Json] = []
        self._tokens = 0
        self._reasoning_tokens = 0
        self._unsent_logprobs: list[Json] = []  # of tokens whose text is held back
        self._block_logprobs: list[Json] = []

    def start_events(self) -> Iterable[Json]:
        return (self._event(name, response=self._response("in_progress")) for name in ("created", "in_progress"))

    def progress_events(self, index: int, event: PrefillEvent) -> Iterable[Json]:
        if self._return_progress:
            progress = report_progress(event, with_timings=self._timings_per_token)
            yield self._event("in_progress", response=self._response("in_progress"), **progress)

    def delta_events(self, index: int, delta: Delta) -> Iterator[Json]:
        self._tokens += len(delta.token_ids)
        if delta.reasoning:
            self._reasoning_tokens = self._tokens
        self._unsent_logprobs += report_logprobs(self.input_processor.tokenizer, delta.logprobs)
        return super().delta_events(index, delta)

    def block_start_events(self, block: ContentBlock) -> Iterable[Json]:
        self._block_logprobs = []
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=len(self._items), item=item)
        if block.kind != "call":
            yield self._item_event(block, "content_part.added", part=self._part(block))

    def block_delta_events(self, block: ContentBlock, piece: str) -> Iterable[Json]:
        logprobs = self._unsent_logprobs
        self._unsent_logprobs = []
        self._block_logprobs += logprobs
        more = {"logprobs": logprobs} if block.kind == "text" else {}
        timings = {"timings": report_timings(self.outputs[0].timings)} if self._timings_per_token else {}
        if block.kind != "call" or self._tool(block).kind == "function":  # the input of others is sent whole
            yield self._item_event(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=piece, **more, **timings)

    def block_stop_events(self, block: ContentBlock) -> Iterable[Json]:
        done = f"{_EVENT_NAMES[block.kind]}.done"
        item = self._item(block, self._status() if self.replies else "completed")
        if item["type"] == "function_call":
            yield self._item_event(block, done, name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":
            yield self._item_event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind != "call":
            part = self._part(block)
            yield self._item_event(block, done, **{name: part[name] for name in ("text", "logprobs") if name in part})
            yield self._item_event(block, "content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def end_events(self) -> Iterable[Json]:
        yield self._event("completed", response=self.full_response(), timings=report_timings(self.replies[0].timings))

    def full_response(self) -> Json:
        status = self._status()
        usage = self.replies[0].usage
        return self._response(status) | {
            "output": self._items,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def error_event(self, error: Json) -> Json:
        head = {"type": "error", "sequence_number": next(self._sequence_numbers), "code": error["type"]}
        return head | {"message": error["message"], "error": error}

    def _status(self) -> str:
        return "incomplete" if self.replies[0].finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self.created, "model": self.model}
        return head | {"status": status, "output": [], "error": None} | self._echoed

    def _tool(self, block: ContentBlock) -> DeclaredTool:
        name = block.name or ""
        return self._tools.get(name) or DeclaredTool("function", name, None, {})

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{len(self._items)}"

    def _item(self, block: ContentBlock, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._tool(block).call(block.text)
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}

    def _part(self, block: ContentBlock) -> Json:
        more = {"annotations": [], "logprobs": list(self._block_logprobs)} if block.kind == "text" else {}
        return {"type": _EVENT_NAMES[block.kind], "text": block.text} | more

    def _item_event(self, block: ContentBlock, name: str, /, **fields: Any) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=self._item_id(block), output_index=len(self._items), **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)} | fields
