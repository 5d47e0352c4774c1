"""Translates the request fields of other servers, such as vLLM and text-generation-webui, or refuses them by name."""

from typing import Any

from jinfer.serving.protocols.fields import Fields
from jinfer.text import large_json

# Maps each alias to jinfer's field. Where a request has both, as SillyTavern's do, jinfer's wins.
_ALIASES = {
    "repetition_penalty": "repeat_penalty",
    "rep_pen": "repeat_penalty",
    "rep_pen_range": "repeat_last_n",
    "typical": "typical_p",
    "nsigma": "top_n_sigma",
    "mirostat_mode": "mirostat",
    "ban_eos_token": "ignore_eos",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "num_predict": "max_tokens",
    "sampler_seed": "seed",
    "random_seed": "seed",
    "stop_sequences": "stop",
    "stopping_strings": "stop",
    "grammar_string": "grammar",
}

# Fields that jinfer has nothing for, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["top_a", "epsilon_cutoff", "eta_cutoff", "smoothing_factor", "skew", "penalty_alpha"], (0,)),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "min_length", "no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["tfs", "tfs_z", "guidance_scale", "encoder_repetition_penalty", "length_penalty"], (1,)),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "bad_words", "banned_strings", "documents"], ([],)),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim", "echo"], (False,)),
    **dict.fromkeys(["do_sample", "skip_special_tokens", "add_bos_token"], (True,)),
    **dict.fromkeys(["guided_regex", "regex", "structural_tag", "guided_whitespace_pattern", "chat_template"], ("",)),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs", "prompt_embeds"], ()),
    "num_beams": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
}


def translate(body: Fields) -> None:
    """Rewrites the body in jinfer's own fields."""
    body.reject_unsupported(**_UNSUPPORTED)
    _translate_constraint(body)
    for alias, name in _ALIASES.items():
        if alias in body.values:
            body.values.setdefault(name, body.values[alias])


def _translate_constraint(body: Fields) -> None:
    structured = body.get_object("structured_outputs")
    structured.reject_unsupported(regex=("",), structural_tag=("",), whitespace_pattern=("",))
    structured.reject_unsupported(disable_any_whitespace=(False,), disable_additional_properties=(False,))
    if structured.get("json_object", bool):
        _constrain(body, structured, "json_object", "json_schema", {"type": "object"})
    for holder, name in ((body, "guided_json"), (structured, "json")):
        if name in holder.values:
            _constrain(body, holder, name, "json_schema", _schema(holder, name))
    for holder, name in ((body, "guided_grammar"), (body, "ebnf"), (structured, "grammar")):
        if holder.get(name, str):
            _constrain(body, holder, name, "grammar", holder.get(name))
    for holder, name in ((body, "guided_choice"), (structured, "choice")):
        if holder.get(name, list):
            _constrain(body, holder, name, "grammar", _choice_grammar(holder, name))


def _constrain(body: Fields, holder: Fields, name: str, target: str, value: object) -> None:
    """Sets the body's field `target` to `value`, which was translated from the field `name` of `holder`."""
    if body.get(target) not in (None, "", value):
        raise holder.error(name, "cannot be given together with another schema or grammar")
    body.values[target] = value


def _schema(holder: Fields, name: str) -> object:
    schema = holder.get(name, dict, str)
    try:
        schema = large_json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise holder.error(name, "must be a JSON schema")
    return schema


def _choice_grammar(holder: Fields, name: str) -> str:
    choices = holder.get(name, list)
    if not all(isinstance(choice, str) for choice in choices):
        raise holder.error(name, "must be a list of strings")
    literals = ("".join(f"\\U{ord(character):08x}" for character in choice) for choice in choices)
    return "root ::= " + " | ".join(f'"{literal}"' for literal in literals)
