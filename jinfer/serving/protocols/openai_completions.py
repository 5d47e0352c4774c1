"""OpenAI's Completions API, which continues raw text."""

import itertools
from collections.abc import Iterable

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, Reply
from jinfer.serving.protocols.choices import OpenAIHandler, report_logprobs, report_timings
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import read_completions, read_sampling


class CompletionHandler(OpenAIHandler):
    """Serves /v1/completions."""

    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        body.reject_unsupported(suffix=("",), best_of=(1, body.get("n")))
        top = body.get("logprobs", int, bool)
        sampling = read_sampling(input_processor, body, logprobs=None if top is None or top is False else int(top))
        groups = read_completions(input_processor, body, sampling)
        self.outputs = [output for group in groups for output in group]
        self.choices_per_prompt = len(groups[0])
        self._offsets = [0] * len(self.outputs)

    def empty_chunk(self, index: int) -> Json:
        return self.envelope([{"index": index, "text": "", "logprobs": None, "finish_reason": None}])

    def chunks(self, index: int, delta: Delta) -> Iterable[Json]:
        if delta.text or delta.logprobs or delta.reply:
            timings = {"timings": report_timings(delta.reply.timings)} if delta.reply else {}
            yield self.envelope([self._choice(index, delta)]) | timings

    def full_response(self) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(self.replies)]
        return self.envelope(choices) | self.totals()

    def _choice(self, index: int, part: Delta | Reply) -> Json:
        logprobs = self._logprobs(index, report_logprobs(self.input_processor.tokenizer, part.logprobs))
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _logprobs(self, index: int, entries: list[Json]) -> Json | None:
        """Reports logprobs in both llama-server's shape and OpenAI's."""
        if not entries:
            return None
        tokens = [entry["token"] for entry in entries]
        offsets = list(itertools.accumulate(map(len, tokens), initial=self._offsets[index]))
        self._offsets[index] = offsets.pop()
        return {
            "content": entries,
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Where tokens have the same text, the likeliest is written last and stays.
            "top_logprobs": [{top["token"]: top["logprob"] for top in e["top_logprobs"][::-1]} for e in entries],
            "text_offset": offsets,
        }
