"""llama-server's own routes: /completion, /tokenize and /detokenize."""

from collections.abc import Iterable

from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, Reply
from jinfer.serving.protocols.choices import ChoicesHandler, report_logprobs, report_timings
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.serving.protocols.params import read_completions, read_sampling, report_sampling, tokenize_mixed


class LlamaCompletionHandler(ChoicesHandler):
    """Serves /completion."""

    def __init__(self, input_processor: InputProcessor, body: Fields, model: str) -> None:
        super().__init__(input_processor, body, model)
        body.reject_unsupported(image_data=([],))
        self._fields = body.get("response_fields", list, default=[])
        if not all(isinstance(path, str) for path in self._fields):
            raise body.error("response_fields", "must be a list of strings")
        self._return_tokens = body.get("return_tokens", bool, default=False)
        sampling = read_sampling(input_processor, body, logprobs=body.get("logprobs", int) or None)
        groups = read_completions(input_processor, body, sampling)
        self.outputs = [output for group in groups for output in group]
        self._predicted = [0] * len(self.outputs)
        texts = [_decode(input_processor, group[0].request.prompt) for group in groups]
        self._prompts = [text for text in texts for _ in groups[0]]

    def empty_chunk(self, index: int) -> Json:
        counts = {
            "tokens_predicted": self._predicted[index],
            "tokens_evaluated": len(self.outputs[index].request.prompt),
        }
        return {"index": index, "content": "", "tokens": [], "stop": False, "id_slot": self.slot} | counts

    def chunks(self, index: int, delta: Delta) -> Iterable[Json]:
        self._predicted[index] += len(delta.token_ids)
        if delta.token_ids or delta.text:
            yield self.empty_chunk(index) | self._text(delta) | {"tokens": delta.token_ids}
        if delta.reply:
            yield self._selected(self._final_chunk(index, delta.reply))

    def full_response(self) -> Json | list[Json]:
        results = []
        for index, reply in enumerate(self.replies):
            result = self._final_chunk(index, reply) | self._text(reply)
            result["tokens"] = reply.token_ids if self._return_tokens else []
            results.append(self._selected(result))
        return results if len(results) > 1 else results[0]

    def _selected(self, result: Json) -> Json:
        """Keeps what `response_fields` names, if it names anything. A slash in a name leads into an object."""
        if not self._fields:
            return result
        paths = dict(result)
        for name, value in result.items():
            if isinstance(value, dict):
                paths |= {f"{name}/{inner}": each for inner, each in value.items()}
        return {path: paths[path] for path in self._fields if path in paths}

    def _text(self, part: Delta | Reply) -> Json:
        entries = report_logprobs(self.input_processor.tokenizer, part.logprobs)
        return {"content": part.text} | ({"completion_probabilities": entries} if entries else {})

    def _final_chunk(self, index: int, reply: Reply) -> Json:
        engine = self.input_processor.engine
        sampling = self.outputs[index].request.sampling
        return self.empty_chunk(index) | {
            "stop": True,
            "model": self.model,
            "prompt": self._prompts[index],
            "generation_settings": report_sampling(sampling, self.input_processor.tokenizer.end_ids),
            "stop_type": _stop_type(reply),
            "has_new_line": "\n" in reply.text,
            "stopping_word": reply.stop_string or "",
            "truncated": reply.finish_reason == "length" and reply.usage.total_tokens >= engine.context,
            "tokens_predicted": reply.usage.completion_tokens,
            "tokens_cached": reply.usage.cached_tokens,
            "timings": report_timings(reply.timings),
        }


def _stop_type(reply: Reply) -> str:
    if reply.finish_reason == "length":
        return "limit"
    return "word" if reply.stop_string else "eos"


def tokenize(input_processor: InputProcessor, body: Fields) -> Json:
    tokens = tokenize_mixed(
        input_processor.tokenizer,
        body.get("content", str, list, default=""),
        add_special=body.get("add_special", bool, default=False),
        parse_special=body.get("parse_special", bool, default=True),
    )
    if not body.get("with_pieces", bool):
        return {"tokens": iter(tokens)}
    distinct = {token for token in tokens}  # noqa: C416, since `set` would hold the GIL for one long call
    entries = {token: {"id": token, "piece": _piece(input_processor, token)} for token in distinct}
    return {"tokens": (entries[token] for token in tokens)}


def detokenize(input_processor: InputProcessor, body: Fields) -> Json:
    return {"content": _decode(input_processor, body.get("tokens", list, default=[]))}


def _decode(input_processor: InputProcessor, tokens: Iterable[int]) -> str:
    """Joins the tokens' pieces. As in llama-server, the space that SentencePiece puts before a text stays."""
    return input_processor.tokenizer.decode(tokens, special=True, continuation=True)


def _piece(input_processor: InputProcessor, token: int) -> str | list[int]:
    """Gives a token's text, or its bytes if they are not whole characters."""
    piece = input_processor.tokenizer.piece(token, special=True)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
