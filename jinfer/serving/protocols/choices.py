"""The base of the APIs whose response is a list of choices, and their reports of timings and logprobs."""

import importlib.metadata
from collections.abc import Iterable, Sequence

from jinfer.engine.request import PrefillEvent
from jinfer.executor.outputs import Logprob
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, Timings
from jinfer.serving.protocols.base import ProtocolHandler, new_id
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.text.tokenizer import Tokenizer

BUILD = f"jinfer-{importlib.metadata.version('jinfer')}"


class ChoicesHandler(ProtocolHandler):
    """Streams each choice as chunks, with llama-server's optional prompt progress and timings."""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        self._return_progress = body.get("return_progress", bool, default=False)
        self._timings_per_token = body.get("timings_per_token", bool, default=False)

    def chunks(self, index: int, delta: Delta) -> Iterable[Json]:
        raise NotImplementedError

    def empty_chunk(self, index: int) -> Json:
        raise NotImplementedError

    def progress_events(self, index: int, event: PrefillEvent) -> Iterable[Json]:
        if self._return_progress:
            yield self.empty_chunk(index) | report_progress(event, with_timings=self._timings_per_token)

    def delta_events(self, index: int, delta: Delta) -> Iterable[Json]:
        if not self.is_streaming:
            return
        for chunk in self.chunks(index, delta):
            if self._timings_per_token:
                chunk["timings"] = report_timings(self.outputs[index].timings)
            yield chunk


class OpenAIHandler(ChoicesHandler):
    """Adds the envelope and the usage that OpenAI's chat completions and completions share."""

    stream_terminator = b"data: [DONE]\n\n"
    id_prefix: str
    response_object: str
    chunk_object: str
    choices_per_prompt: int

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        self._id = new_id(self.id_prefix)
        self._include_usage = body.get_object("stream_options").get("include_usage", bool, default=False)

    def envelope(self, choices: list[Json]) -> Json:
        kind = self.chunk_object if self.is_streaming else self.response_object
        head = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return head | {"system_fingerprint": BUILD, "choices": choices}

    def end_events(self) -> Iterable[Json]:
        if self._include_usage:
            yield self.envelope([]) | self.totals()

    def totals(self) -> Json:
        """Gives the usage, in which a prompt counts once for all its choices, and the first choice's timings."""
        usages = [reply.usage for reply in self.replies]
        prompts = usages[:: self.choices_per_prompt]
        prompt_tokens = sum(each.prompt_tokens for each in prompts)
        completion_tokens = sum(each.completion_tokens for each in usages)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }
        return {"usage": usage, "timings": report_timings(self.replies[0].timings)}


def report_progress(event: PrefillEvent, *, with_timings: bool) -> Json:
    """Gives the fields that tell a stream how far its prompt has come."""
    computed = event.processed - event.cached
    counts = {"total": event.total, "cache": event.cached, "processed": event.processed}
    report = {"prompt_progress": counts | {"time_ms": round(1000 * event.seconds)}}
    if with_timings:
        milliseconds = 1000 * event.seconds if computed else 0.0
        report["timings"] = report_timings(Timings(event.cached, computed, milliseconds, 0, 0.0))
    return report


def report_timings(timings: Timings) -> Json:
    report: Json = {"cache_n": timings.cache_n}
    for phase, count, milliseconds, rate in (
        ("prompt", timings.prompt_n, timings.prompt_ms, timings.prompt_per_second),
        ("predicted", timings.predicted_n, timings.predicted_ms, timings.predicted_per_second),
    ):
        report |= {f"{phase}_n": count, f"{phase}_ms": milliseconds}
        report |= {f"{phase}_per_token_ms": 1000 / rate if rate else 0.0, f"{phase}_per_second": rate}
    if timings.draft_n:
        report |= {"draft_n": timings.draft_n, "draft_n_accepted": timings.draft_n_accepted}
    return report


def report_logprobs(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        piece = tokenizer.piece(token)
        return {"id": token, "token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

    entries = []
    for sampled in logprobs:
        top = [entry(token, logprob) for token, logprob in sampled.top]
        entries.append(entry(sampled.token_id, sampled.logprob) | {"top_logprobs": top})
    return entries
