"""Reads the request fields that all generating routes share: sampling, constraints, thinking and prompts."""

import dataclasses
import logging
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from jinfer.errors import RequestError
from jinfer.frontend.input_processor import InputProcessor
from jinfer.frontend.output_processor import OutputProcessor
from jinfer.multimodal.tiles import PlacedTile
from jinfer.options.declare import MAX_CONTEXT
from jinfer.options.sampling import Sampling
from jinfer.serving.protocols.fields import Fields, Json
from jinfer.text import large_json
from jinfer.text.chat import Chat, Constraint
from jinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_CHOICES = 128  # replies to one request
MEDIA_MARKER = "<__media__>"  # the place of an image in a raw prompt

_SAMPLING_FIELDS = [option.name for option in Sampling.options() if option.name != "logprobs"]
_BUDGET_FIELDS = (
    *("reasoning_budget_tokens", "thinking_budget_tokens", "reasoning_budget"),
    *("thinking_token_budget", "thinking_budget"),
)
# A value beyond these is clamped by llama-server, or has the same effect there as the limit.
_LIMITS = {
    **dict.fromkeys(["top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"], (0, 1)),
    **dict.fromkeys(["temperature", "dynatemp_range"], (0, 1e6)),
    **dict.fromkeys(["repeat_last_n", "dry_penalty_last_n"], (-math.inf, MAX_CONTEXT)),
    "top_k": (-1, 2**31 - 1),
    "top_n_sigma": (-1, 1e6),
    "mirostat": (0, 2),
}


def read_sampling(input_processor: InputProcessor, body: Fields, **overrides: Any) -> Sampling:
    """Reads the sampling parameters. `overrides` are those that an API names in its own way; None is not given."""
    body.reject_unsupported(n_indent=(0,), t_max_predict_ms=(0, -1), post_sampling_probs=(False,))
    if any(adapter.get("scale") != 0 for adapter in body.get_objects("lora")):
        raise body.error("lora", "is not supported")
    if body.get("adaptive_target", int, float, default=-1) >= 0:
        raise body.error("adaptive_target", "is not supported; a negative value turns it off")
    given = {name: _clamped(name, body.get(name)) for name in _SAMPLING_FIELDS}
    if not body.get("dry_multiplier", default=input_processor.sampling.dry_multiplier):
        given["dry_allowed_length"] = given["dry_allowed_length"] or None
    if type(given["dry_base"]) in (int, float) and given["dry_base"] < 1:  # llama-server takes its default then
        given["dry_base"] = None
    given["dry_sequence_breakers"] = _breakers(given["dry_sequence_breakers"])
    given["max_tokens"] = body.first_of("n_predict", "max_completion_tokens", "max_tokens")
    if given["seed"] == 2**32 - 1:  # how llama-server writes -1
        given["seed"] = -1
    given["logprobs"] = body.get("n_probs", int) or None
    given["logit_bias"] = _biases(input_processor.tokenizer, body)
    given |= _without_none(overrides)
    for name, value in given.items():
        if type(value) is float and value.is_integer():  # JSON has one kind of number, and some clients write 40.0
            given[name] = int(value)
    return input_processor.sampling.take(given)


def read_choices(body: Fields, sampling: Sampling, prompts: int = 1) -> list[Sampling]:
    """Gives the sampling parameters of each choice for one prompt. With a seed, each choice takes the next one."""
    count = body.get("n_cmpl" if "n_cmpl" in body.values else "n", int, default=1)
    if not 1 <= count * prompts <= MAX_CHOICES:
        raise RequestError(f"a request can ask for 1 to {MAX_CHOICES} replies, not {count * prompts}")
    if sampling.seed < 0:
        return [sampling] * count
    return [dataclasses.replace(sampling, seed=(sampling.seed + index) % 2**64) for index in range(count)]


def read_constraint(body: Fields, response_format: Fields | None = None) -> Constraint | None:
    """Reads the JSON schema or grammar. An API that has its own field for `response_format` passes that."""
    body.reject_unsupported(grammar_lazy=(False,), grammar_triggers=([],), preserved_tokens=([],))
    if response_format is None or not response_format.values:
        response_format = body.get_object("response_format")
    kind = "text"
    if response_format.values:
        kind = response_format.one_of("type", "text", "json_object", "json_schema")
    nested = response_format.get_object("json_schema")
    schema = body.get("json_schema")
    if kind != "text":
        inner = nested.get("schema", dict, default=response_format.get("schema", dict))
        if inner is not None and schema is not None:
            raise RequestError("give a schema in json_schema or in the response's format, not both")
        if kind == "json_schema" and inner is None and schema is None:
            raise response_format.error("type", "is json_schema, but there is no schema")
        if schema is None:
            schema = {"type": "object"} if inner is None else inner
    constraint = Constraint.of(schema, body.get("grammar"))
    is_strict = nested.get("strict", bool, default=response_format.get("strict", bool))
    if constraint and kind != "text" and not is_strict:
        return dataclasses.replace(constraint, strict=False)
    return constraint


def read_chat(body: Fields, messages: Any, constraint: Constraint | None, **overrides: Any) -> Chat:
    """Builds a `Chat`. `overrides` are its other fields, and those that an API names in its own way."""
    reasoning = _reasoning(body)
    given = {
        "parallel_tool_calls": body.get("parallel_tool_calls", bool),
        "chat_template_kwargs": body.get("chat_template_kwargs", dict),
        "reasoning": reasoning.get("enabled"),
        "reasoning_effort": reasoning.get("effort", str),
        "reasoning_format": body.get("reasoning_format", str),
        "reasoning_budget": reasoning.get("max_tokens"),
        "reasoning_budget_message": body.get("reasoning_budget_message", str),
        "continue_final_message": body.get("continue_final_message", bool),
        "add_generation_prompt": body.get("add_generation_prompt", bool),
    }
    given |= _without_none(overrides)
    return Chat(messages, constraint=constraint, **given)


def skip_tool(kind: object) -> None:
    """Logs that a tool is not offered to the model. Agents list hosted tools, such as web search, by default."""
    log.warning("a tool of type %.80r is skipped, since only its provider can describe or run it", kind)


def read_completions(input_processor: InputProcessor, body: Fields, sampling: Sampling) -> list[list[OutputProcessor]]:
    """Prepares the choices of each prompt. A list that holds a token id is one prompt, and any other is several."""
    body.reject_unsupported(add_special_tokens=(True,))
    given = body.require("prompt", str, list, dict)
    several = isinstance(given, list) and given and not any(type(part) is int for part in given)
    prompts = given if several else [given]
    if len(prompts) > MAX_CHOICES:
        raise body.error("prompt", f"has {len(prompts):,} prompts, and the limit is {MAX_CHOICES}")
    if len(prompts) > 1 and any(isinstance(each, dict) and each.get("multimodal_data") for each in prompts):
        raise body.error("prompt", "can have images only if it is the request's one prompt")
    constraint = read_constraint(body)
    choices = read_choices(body, sampling, len(prompts))
    groups = []
    for prompt in prompts:
        tokens, images = _prompt(input_processor, prompt, sampling)
        groups.append([input_processor.completion(tokens, each, constraint, images) for each in choices])
    return groups


def tokenize_mixed(tokenizer: Tokenizer, parts: Any, *, add_special: bool, parse_special: bool = True) -> Sequence[int]:
    """Tokenizes a text, or a list of texts and token ids."""
    if isinstance(parts, str):
        return tokenizer.encode_packed(parts, add_special=add_special, parse_special=parse_special)
    tokens: list[int] = []
    for index, part in enumerate(parts if isinstance(parts, list) else [parts]):
        if isinstance(part, str):
            ids = tokenizer.encode_packed(part, add_special=add_special and not index, parse_special=parse_special)
            tokens.extend(token for token in ids)  # in Python, so that other threads can run
        elif type(part) is int:
            tokens.append(part)
        else:
            raise RequestError(f"a prompt is made of text and token ids, not of {part!r:.80}")
    return tokens


def report_sampling(sampling: Sampling, end_ids: Collection[int] = ()) -> Json:
    """Gives the settings under the names of their request fields. `ignore_eos` shows as a ban of `end_ids` too."""
    pairs = list(sampling.logit_bias)
    if sampling.ignore_eos:
        pairs += [(token, -math.inf) for token in sorted(end_ids)]
    biases = [{"token": token, "bias": bias if bias > -math.inf else None} for token, bias in pairs]
    renamed = {"n_predict": sampling.max_tokens, "n_probs": sampling.logprobs or 0, "logit_bias": biases}
    return {name: getattr(sampling, name) for name in _SAMPLING_FIELDS} | renamed


def _prompt(
    input_processor: InputProcessor, given: Any, sampling: Sampling
) -> tuple[Sequence[int], tuple[PlacedTile, ...]]:
    """Gives one prompt's tokens and images. Only a prompt that is an object can have images."""
    if not isinstance(given, dict):
        return tokenize_mixed(input_processor.tokenizer, given, add_special=True), ()
    fields = Fields(given, "prompt")
    sources = fields.get("multimodal_data", list)
    if not sources:
        return _prompt(input_processor, fields.require("prompt_string", str, list), sampling)
    if not all(isinstance(source, str) for source in sources):
        raise fields.error("multimodal_data", "must be a list of images in base64")
    texts = fields.require("prompt_string", str).split(MEDIA_MARKER)
    if len(texts) != len(sources) + 1:
        problem = f"needs one {MEDIA_MARKER} for each image, but has {len(texts) - 1} for {len(sources)}"
        raise fields.error("prompt_string", problem)
    return input_processor.with_images(texts, sources, sampling)


def _without_none(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _clamped(name: str, value: Any) -> Any:
    if name not in _LIMITS or type(value) not in (int, float):
        return value
    low, high = _LIMITS[name]
    return min(max(value, low), high)


def _breakers(given: Any) -> Any:
    """Reads DRY's breakers, which SillyTavern sends to some servers as the JSON text of a list."""
    try:
        parsed = large_json.loads(given) if isinstance(given, str) else None
    except (ValueError, RecursionError):
        return given
    return parsed if isinstance(parsed, list) else given


def _reasoning(body: Fields) -> Fields:
    """Reads the thinking settings, in any server's fields, as the object that `reasoning` can be."""
    settings: Json = {}
    for name, types in {"think": (bool, str), "thinking": (bool, dict), "enable_thinking": (bool,)}.items():
        value = body.get(name, *types)
        if isinstance(value, bool):
            settings["enabled"] = value
        elif isinstance(value, str):
            settings["effort"] = value
        elif value is not None:
            mode = body.get_object(name).one_of("type", "enabled", "disabled", "adaptive", default="adaptive")
            settings["enabled"] = {"enabled": True, "disabled": False}.get(mode)
            settings["max_tokens"] = body.get_object(name).get("budget_tokens", int)
    switch = body.get("reasoning", bool, str, dict)
    top_level = {
        "enabled": None if isinstance(switch, dict) else switch,
        "effort": body.get("reasoning_effort", str),
        "max_tokens": body.first_of(*_BUDGET_FIELDS),
    }
    nested = body.get_object("reasoning").values if isinstance(switch, dict) else {}
    return Fields(settings | _without_none(top_level) | nested, "reasoning")


def _biases(tokenizer: Tokenizer, body: Fields) -> list[tuple[int, Any]] | None:
    """Reads `logit_bias`. Text in place of an id biases each of its tokens."""
    given = body.get("logit_bias", dict, list)
    if given is None:
        return None
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch(r"-?[0-9]{1,20}", key) else key, bias] for key, bias in given.items()]
    if not all(isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str) for pair in given):
        raise body.error("logit_bias", "must map token ids to biases, or list them in pairs")
    return [(token, bias) for key, bias in given for token in tokenize_mixed(tokenizer, key, add_special=False)]
