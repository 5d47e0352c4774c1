"""Turns a request's events into text: as deltas while they come, and as one reply at the end."""

from dataclasses import dataclass

from jinfer.engine.request import FinishReason, Logprob, Progress, Request
from jinfer.text.reasoning import ReasoningSplitter
from jinfer.text.stream import TextStream
from jinfer.text.tokenizer import Tokenizer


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
    """The prompt's time runs up to the first token, so the decoding rate counts the tokens after that one."""

    cache_n: int
    prompt_n: int  # only those that were computed
    prompt_ms: float
    predicted_n: int
    predicted_ms: float

    @property
    def prompt_per_second(self) -> float:
        return 1000 * self.prompt_n / self.prompt_ms

    @property
    def predicted_per_second(self) -> float:
        return 1000 * (self.predicted_n - 1) / self.predicted_ms if self.predicted_ms else 0.0


@dataclass(frozen=True)
class Reply:
    """`token_ids` holds every drawn token, with the one that ended the reply. `logprobs` follows it, if asked for."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings


@dataclass(frozen=True)
class Delta:
    """What a reply gains in one step. The last delta has a finish reason and the whole reply."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: FinishReason | None = None
    reply: Reply | None = None


class ReplyBuilder:
    def __init__(self, request: Request, tokenizer: Tokenizer, splitter: ReasoningSplitter | None = None) -> None:
        self.request = request
        self.reply: Reply | None = None
        self._stream, self._splitter = TextStream(tokenizer, request.sampling.stop), splitter
        self._deltas: list[Delta] = []
        self._prompt_seconds = 0.0

    def feed(self, event: Progress) -> Delta:
        self._prompt_seconds = self._prompt_seconds or event.seconds
        token_ids = [] if event.token_id is None else [event.token_id]
        text = "" if event.finish_reason == "stop" else "".join(map(self._stream.push, token_ids))
        if event.finish_reason:
            text += self._stream.finish()
        finish_reason = "stop" if self._stream.stopped_by else event.finish_reason

        reasoning = ""
        if self._splitter:
            reasoning, text = self._splitter.push(text)
            if finish_reason:
                more_reasoning, more_text = self._splitter.finish()
                reasoning, text = reasoning + more_reasoning, text + more_text
        logprobs = [event.logprob] if event.logprob else []
        self._deltas.append(Delta(text, reasoning, token_ids, logprobs))
        if not finish_reason:
            return self._deltas[-1]
        self.reply = self._whole(finish_reason, event)
        return Delta(text, reasoning, token_ids, logprobs, finish_reason, self.reply)

    def _whole(self, finish_reason: FinishReason, last: Progress) -> Reply:
        token_ids = [token for delta in self._deltas for token in delta.token_ids]
        prompt, predicted = len(self.request.prompt), len(token_ids)
        prompt_ms, predicted_ms = 1000 * self._prompt_seconds, 1000 * (last.seconds - self._prompt_seconds)
        return Reply(
            text="".join(delta.text for delta in self._deltas),
            reasoning="".join(delta.reasoning for delta in self._deltas),
            token_ids=token_ids,
            logprobs=[logprob for delta in self._deltas for logprob in delta.logprobs],
            finish_reason=finish_reason,
            usage=Usage(prompt, predicted, last.cached),
            timings=Timings(last.cached, prompt - last.cached, prompt_ms, predicted, predicted_ms),
        )
