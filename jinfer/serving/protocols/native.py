"""llama-server's own routes for completing and tokenizing."""

from collections.abc import Iterable

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, Reply
from jinfer.serving.protocols.choices import Choices, report_logprobs, report_timings
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.settings import (
    mixed_tokens,
    read_choices,
    read_constraint,
    read_prompts,
    read_sampling,
    report_sampling,
)


class NativeCompletion(Choices):
    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        body.refuse(response_fields=([],), image_data=([],))
        self._returns_tokens = body.get("return_tokens", bool, default=False)
        sampling = read_sampling(input_processor, body, logprobs=body.get("logprobs", int) or None)
        prompts, constraint = read_prompts(input_processor.tokenizer, body), read_constraint(body)
        choices = read_choices(body, sampling, len(prompts))
        self.builders = [input_processor.completion(prompt, each, constraint) for prompt in prompts for each in choices]
        self._predicted = [0] * len(self.builders)
        texts = [input_processor.tokenizer.decode(prompt, special=True) for prompt in prompts]
        self._prompts = [text for text in texts for _ in choices]

    def empty_chunk(self, index: int) -> Json:
        counts = {
            "tokens_predicted": self._predicted[index],
            "tokens_evaluated": len(self.builders[index].request.prompt),
        }
        return {"index": index, "content": "", "tokens": [], "stop": False, "id_slot": self.slot} | counts

    def chunks(self, index: int, delta: Delta) -> Iterable[Json]:
        self._predicted[index] += len(delta.token_ids)
        if delta.token_ids or delta.text:
            yield self.empty_chunk(index) | self._text(delta) | {"tokens": delta.token_ids}
        if delta.reply:
            yield self._end(index, delta.reply)

    def whole(self) -> Json | list[Json]:
        results = [
            self._end(index, reply) | self._text(reply) | {"tokens": reply.token_ids if self._returns_tokens else []}
            for index, reply in enumerate(self.replies)
        ]
        return results if len(results) > 1 else results[0]

    def _text(self, part: Delta | Reply) -> Json:
        entries = report_logprobs(self.input_processor.tokenizer, part.logprobs)
        return {"content": part.text} | ({"completion_probabilities": entries} if entries else {})

    def _end(self, index: int, reply: Reply) -> Json:
        cut = reply.finish_reason == "length"
        return self.empty_chunk(index) | {
            "stop": True,
            "model": self.model,
            "prompt": self._prompts[index],
            "generation_settings": report_sampling(self.builders[index].request.sampling),
            "stop_type": "limit" if cut else "word" if reply.stop_string else "eos",
            "has_new_line": "\n" in reply.text,
            "stopping_word": reply.stop_string or "",
            "truncated": cut and reply.usage.total_tokens >= self.input_processor.engine.context,
            "tokens_predicted": reply.usage.completion_tokens,
            "tokens_cached": reply.usage.cached_tokens,
            "timings": report_timings(reply.timings),
        }


def tokenize(input_processor: InputProcessor, body: Fields) -> Json:
    tokens = mixed_tokens(
        input_processor.tokenizer,
        body.get("content", str, list, default=""),
        add_special=body.get("add_special", bool, default=False),
        parse_special=body.get("parse_special", bool, default=True),
    )
    if not body.get("with_pieces", bool):
        return {"tokens": iter(tokens)}
    distinct = {id for id in tokens}  # noqa: C416, since `set` would be one long call
    entries = {id: {"id": id, "piece": _spell(input_processor.tokenizer.piece(id, special=True))} for id in distinct}
    return {"tokens": (entries[id] for id in tokens)}


def detokenize(input_processor: InputProcessor, body: Fields) -> Json:
    return {"content": input_processor.tokenizer.decode(body.get("tokens", list, default=[]), special=True)}


def _spell(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
