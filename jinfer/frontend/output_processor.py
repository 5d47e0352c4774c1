"""Turns a request's events into text: as deltas while they come, and as one reply at the end."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jinfer.engine.request import Request, TokenEvent
from jinfer.executor.outputs import Logprob
from jinfer.text.grammar.closing import close_thinking
from jinfer.text.parsing.calls import CallDelta, ToolCall
from jinfer.text.parsing.parser import ReplyParser
from jinfer.text.parsing.reply_format import ReplyFormat
from jinfer.text.tokenizer import Tokenizer
from jinfer.text.tokenizer.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # counted in `prompt_tokens` too

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """The times and token counts of a reply, under llama-server's names.

    The prompt's time runs up to the first token, so the decoding rate counts the tokens after that one.
    """

    cache_n: int
    prompt_n: int  # only those that were computed
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    draft_n: int = 0  # drafted tokens that were verified
    draft_n_accepted: int = 0

    @property
    def prompt_per_second(self) -> float:
        return 1000 * self.prompt_n / self.prompt_ms if self.prompt_ms else 0.0

    @property
    def predicted_per_second(self) -> float:
        return 1000 * (self.predicted_n - 1) / self.predicted_ms if self.predicted_ms else 0.0


@dataclass(frozen=True)
class Reply:
    """A finished reply.

    `token_ids` holds every sampled token, with the one that ended the reply. `logprobs` follows it, if asked for.
    """

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended the reply

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message in OpenAI's shape, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


@dataclass(frozen=True)
class Delta:
    """What a reply gains in one step. The last delta has a finish reason and the whole reply."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None = None
    reply: Reply | None = None
    tool_calls: list[CallDelta] = field(default_factory=list)


class OutputProcessor:
    """Detokenizes one request's tokens, checks its stop strings, and parses reasoning and tool calls."""

    def __init__(self, request: Request, tokenizer: Tokenizer, reply_format: ReplyFormat) -> None:
        if reply_format.start != "answer":
            request = replace(request, on_end_token=functools.partial(close_thinking, tokenizer, reply_format))
        self.request = request
        self.reply: Reply | None = None
        self._detokenizer = Detokenizer(tokenizer)
        self._parser = ReplyParser(reply_format, stop=request.sampling.stop)
        self._deltas: list[Delta] = []
        self._prompt_seconds = 0.0
        self._predicted = 0
        self._last = TokenEvent(None, None, None, 0.0, 0)

    @property
    def timings(self) -> Timings:
        """The timings up to the last delta."""
        return Timings(
            cache_n=self._last.cached,
            prompt_n=len(self.request.prompt) - self._last.cached,
            prompt_ms=1000 * self._prompt_seconds,
            predicted_n=self._predicted,
            predicted_ms=1000 * (self._last.seconds - self._prompt_seconds),
            draft_n=self._last.drafted,
            draft_n_accepted=self._last.accepted,
        )

    def feed(self, event: TokenEvent) -> Delta:
        """Turns the next event into a delta. The last one also sets `reply`."""
        token_ids = [] if event.token_id is None else [event.token_id]
        if not self._prompt_seconds:
            self._prompt_seconds = event.seconds
        self._last = event
        self._predicted += len(token_ids)
        text = "" if event.finish_reason == "stop" else "".join(map(self._detokenizer.push, token_ids))
        if event.finish_reason:
            text += self._detokenizer.finish()
        is_last = event.finish_reason is not None
        reasoning, text, calls = self._parser.push(text, last=is_last, truncated=event.finish_reason == "length")
        finish_reason: FinishReason | None = "stop" if self._parser.stopped_by else event.finish_reason
        delta = Delta(text, reasoning, token_ids, [event.logprob] if event.logprob else [], tool_calls=calls)
        self._deltas.append(delta)
        if not finish_reason:
            return delta
        if finish_reason == "stop" and self._parser.log and not self._parser.log.unfinished:
            finish_reason = "tool_calls"
        self.reply = self._make_reply(finish_reason)
        return replace(delta, finish_reason=finish_reason, reply=self.reply)

    def _make_reply(self, finish_reason: FinishReason) -> Reply:
        return Reply(
            text="".join(delta.text for delta in self._deltas),
            reasoning="".join(delta.reasoning for delta in self._deltas),
            token_ids=[token for delta in self._deltas for token in delta.token_ids],
            logprobs=[logprob for delta in self._deltas for logprob in delta.logprobs],
            finish_reason=finish_reason,
            usage=Usage(len(self.request.prompt), self._predicted, self._last.cached),
            timings=self.timings,
            tool_calls=self._parser.log.calls,
            stop_string=self._parser.stopped_by,
        )
