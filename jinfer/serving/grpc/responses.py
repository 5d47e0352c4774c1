"""Converts the engine's results to the proto's messages."""

import importlib.metadata
import math
from typing import Any

from jinfer.engine.request import PrefillEvent
from jinfer.engine.stats import Statistics
from jinfer.executor.outputs import Logprob
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import Delta, Reply
from jinfer.options.sampling import Sampling
from jinfer.serving.grpc import inference_pb2 as pb
from jinfer.text.tokenizer import Tokenizer


def write_reply(reply: Reply, tokenizer: Tokenizer) -> pb.Reply:
    return pb.Reply(**_content(reply, tokenizer), **_ending(reply))


def write_delta(delta: Delta | PrefillEvent, tokenizer: Tokenizer) -> pb.Delta:
    if isinstance(delta, PrefillEvent):
        return pb.Delta(prompt_progress=vars(delta))
    ending = _ending(delta.reply) if delta.reply else {}
    return pb.Delta(**_content(delta, tokenizer), **ending)


def write_model_info(input_processor: InputProcessor, names: tuple[str, ...]) -> pb.ModelInfo:
    engine = input_processor.engine
    header = engine.model.header
    return pb.ModelInfo(
        names=[name.encode(errors="replace").decode() for name in names],  # a path need not be Unicode
        architecture=header.get("general.architecture", str),
        context=engine.context,
        trained_context=engine.model.config.context_length,
        vocabulary_size=engine.model.config.vocab_size,
        parameters=sum(math.prod(tensor.shape) for tensor in header.tensors.values()),
        weight_bytes=engine.plan.weight_bytes,
        slots=engine.plan.parallel,
        input_modalities=input_processor.modalities,
        chat_template=input_processor.template.source,
        default_sampling=_sampling(input_processor.sampling),
        server_version=importlib.metadata.version("jinfer"),
        is_sleeping=engine.is_sleeping,
    )


def write_statistics(statistics: Statistics) -> pb.Statistics:
    values: dict[str, Any] = {"running": statistics.running, "accepted_draft_tokens": statistics.accepted_tokens}
    values |= vars(statistics)
    return pb.Statistics(**{name: values[name] for name in pb.Statistics.DESCRIPTOR.fields_by_name})


def _sampling(sampling: Sampling) -> pb.Sampling:
    values = {name: getattr(sampling, name) for name in pb.Sampling.DESCRIPTOR.fields_by_name}
    values["logit_bias"] = dict(sampling.logit_bias)
    values["seed"] = sampling.seed if sampling.seed >= 0 else None
    values["max_tokens"] = min(sampling.max_tokens, 2**31 - 1)
    return pb.Sampling(**values)


def _content(part: Reply | Delta, tokenizer: Tokenizer) -> dict[str, Any]:
    return {
        "text": part.text,
        "reasoning": part.reasoning,
        "tool_calls": [vars(call) for call in part.tool_calls],
        "token_ids": part.token_ids,
        "logprobs": [_logprob(logprob, tokenizer) for logprob in part.logprobs],
    }


def _ending(reply: Reply) -> dict[str, Any]:
    return {
        "finish_reason": f"FINISH_REASON_{reply.finish_reason.upper()}",
        "stop_string": reply.stop_string,
        "usage": vars(reply.usage),
        "timings": vars(reply.timings),
    }


def _logprob(logprob: Logprob, tokenizer: Tokenizer) -> pb.Logprob:
    def entry(token: int, value: float, **more: Any) -> pb.Logprob:
        return pb.Logprob(token_id=token, piece=tokenizer.piece(token, special=True), logprob=value, **more)

    return entry(logprob.token_id, logprob.logprob, top=[entry(*pair) for pair in logprob.top])
