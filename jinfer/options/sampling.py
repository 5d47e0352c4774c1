"""The options of sampling, and of when a reply ends."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jinfer.options.declare import (
    MAX_CONTEXT,
    SWITCH,
    Kind,
    OptionGroup,
    UnsupportedError,
    integer,
    number,
    option,
    require,
    string,
)

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_LOGPROBS = 100
MAX_SALT_LENGTH = 1024
MAX_BREAKERS = 64
MAX_BREAKER_LENGTH = 40
MAX_DRY_RUN = 2048
SAMPLERS = "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
# The options whose defaults a model's file may suggest, each with its key under general.sampling.
FILE_KEYS = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "penalty_repeat",
    "samplers": "sequence",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
}
_SAMPLER_NAMES = {name.replace("_", ""): name for name in SAMPLERS}
_SAMPLER_NAMES |= {"typ": "typ_p", "typical": "typ_p", "typicalp": "typ_p", "nucleus": "top_p", "temp": "temperature"}
_SAMPLER_LETTERS = {"e": "penalties", "d": "dry", "s": "topnsigma", "k": "topk", "y": "typp", "p": "topp", "m": "minp"}
_SAMPLER_LETTERS |= {"x": "xtc", "t": "temperature", "a": "adaptivep", "i": "infill"}
_SAMPLERS_OFF = "adaptivep", "tfsz"  # the settings that would turn these on are refused, so listing them asks nothing


def _check_stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    require(all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops), stops)
    stops = tuple(filter(None, stops))  # an empty one asks for nothing, as in llama-server
    return tuple(require(len(stops) <= MAX_STOP_STRINGS, stops))


def _check_biases(value: Any) -> tuple[tuple[int, float], ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    biases = tuple((int(token), -math.inf if bias is False else float(bias)) for token, bias in pairs)
    return tuple(require(all(token >= 0 and bias <= 1e30 for token, bias in biases), biases))


def _parse_bias(text: str) -> tuple[int, float]:
    sign = min(at for at in (text.find("+"), text.find("-")) if at > 0)
    return int(text[:sign]), float(text[sign:])


def _check_samplers(value: Any) -> tuple[str, ...]:
    given = re.split("[;,]", value) if isinstance(value, str) else value
    words = [re.sub("[-_]", "", str(word).strip().lower()) for word in given]
    if isinstance(value, str) and words[0] not in _SAMPLER_NAMES and set(value) <= _SAMPLER_LETTERS.keys():
        words = [_SAMPLER_LETTERS[letter] for letter in value]
    if "infill" in words:
        raise UnsupportedError("jinfer has no infill sampler")
    words = [word for word in words if word and word not in _SAMPLERS_OFF]
    require(len(set(words) & _SAMPLER_NAMES.keys()) == len(words), words)
    return tuple(dict.fromkeys(_SAMPLER_NAMES[word] for word in words))  # SillyTavern lists typ_p under two names


def _check_breakers(value: Any) -> tuple[str, ...]:
    texts = (value,) if isinstance(value, str) else tuple(value)
    require(all(isinstance(text, str) and text.encode() and len(text) <= MAX_BREAKER_LENGTH for text in texts), texts)
    return () if texts == ("none",) else tuple(require(len(texts) <= MAX_BREAKERS, texts))


def _parse_breaker(text: str) -> str:
    return re.sub(r"\\([nrt\\])", lambda match: {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}[match[1]], text)


def _check_mirostat(value: Any) -> int:
    if integer(0, 2).check(value):
        raise UnsupportedError("jinfer has no Mirostat sampler; use top_p, min_p or top_n_sigma")
    return 0


MIROSTAT = Kind("0", _check_mirostat, int)
ORDER = Kind(f"some of {';'.join(SAMPLERS)}, each once", _check_samplers)
BREAKERS = Kind(
    f"up to {MAX_BREAKERS} strings of 1 to {MAX_BREAKER_LENGTH} characters, or none",
    _check_breakers,
    _parse_breaker,
    repeats=True,
)
STOPS = Kind(f"up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_LENGTH:,} characters", _check_stops, repeats=True)
SALT = string(MAX_SALT_LENGTH)
BIASES = Kind(
    "token ids with biases (a mapping; as a flag, ID+BIAS or ID-BIAS)", _check_biases, _parse_bias, repeats=True
)


@dataclass(frozen=True)
class Sampling(OptionGroup):
    """Sampling"""

    max_tokens: int = option(
        -1, integer(-1, 2**31), "most tokens in a reply; -1 is no limit", "-n", "--predict", "--n-predict",
        env="N_PREDICT",
    )  # fmt: skip
    logit_bias: tuple[tuple[int, float], ...] = option((), BIASES, "added to logits; -inf or False bans a token", "-l")
    ignore_eos: bool = option(False, SWITCH, "ban the tokens that end a reply")
    samplers: tuple[str, ...] = option(SAMPLERS, ORDER, "the samplers to apply, in order")
    repeat_last_n: int = option(64, integer(-1, MAX_CONTEXT), "tokens that penalties look back over; -1 is all")
    repeat_penalty: float = option(1.0, number(0.001, 1e6), "divides recent tokens' logits", env="REPEAT_PENALTY")
    presence_penalty: float = option(
        0.0, number(-1e6, 1e6), "subtracted from recent tokens' logits", env="PRESENCE_PENALTY"
    )
    frequency_penalty: float = option(0.0, number(-1e6, 1e6), "subtracted once per use", env="FREQUENCY_PENALTY")
    dry_multiplier: float = option(0.0, number(0, 1e6), "DRY's penalty for extending a repeated run; 0 is off")
    dry_base: float = option(1.75, number(1, 1e6), "the growth of DRY's penalty with each further token")
    dry_allowed_length: int = option(2, integer(1, MAX_DRY_RUN), "the shortest run that DRY penalizes")
    dry_penalty_last_n: int = option(-1, integer(-1, MAX_CONTEXT), "tokens that DRY looks back over; -1 is all")
    dry_sequence_breakers: tuple[str, ...] | None = option(
        None, BREAKERS, 'texts that end a run for DRY; unset is `\\n`, `:`, `"` and `*`', "--dry-sequence-breaker"
    )
    top_n_sigma: float = option(
        -1.0, number(-1, 1e6), "keep logits within so many deviations of the best; -1 or 0 is off", "--top-nsigma"
    )
    top_k: int = option(40, integer(-1, 2**31 - 1), "keep so many of the likeliest tokens; 0 is off", env="TOP_K")
    typical_p: float = option(1.0, number(0, 1), "keep the most typical tokens up to this mass; 1 is off", "--typical")
    top_p: float = option(0.95, number(0, 1), "keep the likeliest tokens up to this mass; 1 is off", env="TOP_P")
    min_p: float = option(0.05, number(0, 1), "drop tokens under this share of the best; 0 is off", env="MIN_P")
    min_keep: int = option(0, integer(0, 2**31 - 1), "the fewest tokens that typical-p, top-p, min-p and XTC leave")
    xtc_probability: float = option(0.0, number(0, 1), "the chance that XTC drops the leading tokens; 0 is off")
    xtc_threshold: float = option(0.1, number(0, 1), "the probability that makes a token a leading one")
    temperature: float = option(0.8, number(0, 1e6), "divides the logits; 0 is greedy", "--temp", env="TEMPERATURE")
    dynatemp_range: float = option(0.0, number(0, 1e6), "the temperature varies by so much with the entropy; 0 is off")
    dynatemp_exponent: float = option(1.0, number(0, 1e6), "the exponent of that entropy", "--dynatemp-exp")
    mirostat: int = option(0, MIROSTAT, "jinfer has no Mirostat; 0 overrides a file that suggests it")
    seed: int = option(-1, integer(-1, 2**64 - 1), "the same seed gives the same reply; -1 is random", "-s")
    stop: tuple[str, ...] = option(
        (), STOPS, "end the answer before this text; reasoning and tool calls may hold it", "--reverse-prompt"
    )
    cache_prompt: bool = option(True, SWITCH, "bypass the prefix cache", env="CACHE_PROMPT")
    cache_salt: str | None = option(None, SALT, "cached tokens are shared only with requests that have the same salt")
    logprobs: int | None = option(
        None, integer(0, MAX_LOGPROBS), "report each token's log-probability, with so many alternatives"
    )

    @property
    def breakers(self) -> tuple[str, ...]:
        return ("\n", ":", '"', "*") if self.dry_sequence_breakers is None else self.dry_sequence_breakers

    @property
    def is_greedy(self) -> bool:
        return self.temperature == self.dynatemp_range == 0 and "temperature" in self.samplers

    @property
    def chain(self) -> list[str]:
        """The samplers that have an effect, in order."""
        has_penalty = self.repeat_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
        has_effect = {
            "penalties": has_penalty and self.repeat_last_n != 0,
            "dry": self.dry_multiplier > 0 and self.dry_penalty_last_n != 0,
            "top_n_sigma": self.top_n_sigma > 0,
            "top_k": self.top_k > 0,
            "typ_p": self.typical_p < 1,
            "top_p": self.top_p < 1,
            "min_p": self.min_p > 0,
            "xtc": self.xtc_probability > 0 and self.xtc_threshold <= 0.5,
            "temperature": True,
        }
        chain = [name for name in self.samplers if has_effect[name]]
        if self.is_greedy:
            # Nothing matters after the best token is taken, nor does a sampler just before that only drops others.
            del chain[chain.index("temperature") :]
            while chain and chain[-1] in ("top_n_sigma", "top_k", "top_p", "min_p"):
                chain.pop()
            chain.append("temperature")
        return chain
