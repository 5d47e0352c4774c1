"""How tokens are drawn, and when a reply ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinfer.options.declare import MAX_CONTEXT, SWITCH, Group, Kind, integer, number, option, require

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_LOGPROBS = 100


def _check_stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    require(all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops), stops)
    return tuple(require(len(stops) <= MAX_STOP_STRINGS, stops))


def _check_biases(value: Any) -> tuple[tuple[int, float], ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    biases = tuple((int(token), -math.inf if bias is False else float(bias)) for token, bias in pairs)
    return tuple(require(all(token >= 0 and bias <= 1e30 for token, bias in biases), biases))


def _parse_bias(text: str) -> tuple[int, float]:
    sign = min(at for at in (text.find("+"), text.find("-")) if at > 0)
    return int(text[:sign]), float(text[sign:])


STOPS = Kind(f"up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH:,} characters", _check_stops, repeats=True)
BIASES = Kind("token ids with biases (a mapping; as a flag, ID+BIAS or ID-BIAS)", _check_biases, _parse_bias, True)


@dataclass(frozen=True)
class Sampling(Group):
    """Sampling"""

    max_tokens: int = option(
        -1, integer(-1, 2**31), "most tokens in a reply; -1 is no limit", "-n", "--predict", "--n-predict",
        env="N_PREDICT",
    )  # fmt: skip
    logit_bias: tuple[tuple[int, float], ...] = option((), BIASES, "added to logits; -inf or False bans a token", "-l")
    ignore_eos: bool = option(False, SWITCH, "ban the tokens that end a reply")
    repeat_last_n: int = option(64, integer(-1, MAX_CONTEXT), "tokens that penalties look back over; -1 is all")
    repeat_penalty: float = option(1.0, number(0.001, 1e6), "divides recent tokens' logits", env="REPEAT_PENALTY")
    presence_penalty: float = option(0.0, number(-1e6, 1e6), "taken off recent tokens' logits", env="PRESENCE_PENALTY")
    frequency_penalty: float = option(0.0, number(-1e6, 1e6), "taken off once per use", env="FREQUENCY_PENALTY")
    top_k: int = option(40, integer(-1, 2**31 - 1), "keep so many of the likeliest tokens; 0 is off", env="TOP_K")
    top_p: float = option(0.95, number(0, 1), "keep the likeliest tokens up to this mass; 1 is off", env="TOP_P")
    min_p: float = option(0.05, number(0, 1), "drop tokens under this share of the best; 0 is off", env="MIN_P")
    temperature: float = option(0.8, number(0, 1e6), "applied last; 0 is greedy", "--temp", env="TEMPERATURE")
    seed: int = option(-1, integer(-1, 2**64 - 1), "the same seed gives the same reply; -1 is random", "-s")
    stop: tuple[str, ...] = option((), STOPS, "end the reply before this text")
    cache_prompt: bool = option(True, SWITCH, "the flag, or False, bypasses the prefix cache", env="CACHE_PROMPT")
    logprobs: int | None = option(
        None, integer(0, MAX_LOGPROBS), "report each token's log-probability, with so many alternatives"
    )
