"""OpenAI's Chat Completions API."""

from collections.abc import Iterable, Sequence

from jinfer.executor.outputs import Logprob
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, Reply
from jinfer.serving.protocols.choices import OpenAIHandler, report_logprobs, report_timings
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import read_chat, read_choices, read_constraint, read_sampling, skip_tool
from jinfer.text.chat import Chat
from jinfer.text.parsing.calls import CallDelta

DEFAULT_TOP_LOGPROBS = 20  # as in llama-server


def parse_chat(body: Fields) -> Chat:
    body.reject_unsupported(functions=([],), function_call=("none",), audio=(), modalities=(["text"],))
    body.reject_unsupported(parse_tool_calls=(True,))
    if "web_search_options" in body.values:
        skip_tool("web_search")
    tools = []
    for tool, fields in zip(body.get("tools", list, default=[]), body.get_objects("tools"), strict=True):
        kind = fields.get("type", str, default="function")
        if kind in ("function", "custom"):
            tools.append(tool)
        else:
            skip_tool(kind)
    choice = body.get("tool_choice", str, dict)
    return read_chat(body, body.require("messages", list), read_constraint(body), tools=tools, tool_choice=choice)


class ChatCompletionHandler(OpenAIHandler):
    """Serves /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        chat = parse_chat(body)
        sampling = read_sampling(input_processor, body, logprobs=_top_logprobs(body))
        choices = read_choices(body, sampling)
        self.outputs = input_processor.choices(chat, choices)
        self.choices_per_prompt = len(choices)

    def start_events(self) -> Iterable[Json]:
        return (self._chunk(index, {"role": "assistant", "content": None}) for index in range(len(self.outputs)))

    def empty_chunk(self, index: int) -> Json:
        return self._chunk(index, {})

    def chunks(self, index: int, delta: Delta) -> Iterable[Json]:
        calls = [_call(call) for call in delta.tool_calls]
        parts = {"reasoning_content": delta.reasoning, "content": delta.text, "tool_calls": calls}
        changes = {name: part for name, part in parts.items() if part}
        if changes or delta.logprobs:
            yield self._chunk(index, changes, logprobs=self._logprobs(delta.logprobs))
        if delta.reply:
            last = self._chunk(index, {}, finish_reason=delta.finish_reason)
            yield last | {"timings": report_timings(delta.reply.timings)}

    def full_response(self) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(self.replies)]
        return self.envelope(choices) | self.totals()

    def _choice(self, index: int, reply: Reply) -> Json:
        logprobs = self._logprobs(reply.logprobs)
        return {"index": index, "message": reply.message, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _chunk(self, index: int, delta: Json, **more: object) -> Json:
        return self.envelope([{"index": index, "delta": delta, "finish_reason": None} | more])

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        return {"content": report_logprobs(self.input_processor.tokenizer, logprobs)} if logprobs else None


def _top_logprobs(body: Fields) -> int | None:
    if body.get("logprobs", bool):
        return body.get("top_logprobs", int, default=body.get("n_probs", int, default=DEFAULT_TOP_LOGPROBS))
    if body.get("top_logprobs"):
        raise body.error("top_logprobs", "needs logprobs to be true")
    return None


def _call(call: CallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
