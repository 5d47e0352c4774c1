"""Every option, declared once. The flags, the environment variables, the keywords and the reference page follow."""

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jinfer.errors import RequestError

MAX_CONTEXT = 1 << 24
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_LOGPROBS = 100
KV_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0")


def cache_folder() -> Path:
    """Where downloaded models and compiled programs are kept."""
    if folder := os.environ.get("JINFER_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jinfer"


@dataclass(frozen=True)
class Kind:
    """A kind of value. `check` gives its normal form, or raises ValueError, TypeError or OverflowError."""

    wants: str
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = str  # from a flag's or a variable's text
    repeats: bool = False  # the flag may be given several times, which makes a list


def _require(condition: bool, value: Any) -> Any:
    if not condition:
        raise ValueError
    return value


def integer(low: int, high: int) -> Kind:
    def check(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(_require(whole and low <= value <= high, value))

    return Kind(f"a whole number from {low:,} to {high:,}", check, int)


def number(low: float, high: float) -> Kind:
    def check(value: Any) -> float:
        return float(_require(isinstance(value, numbers.Real) and low <= float(value) <= high, value))

    return Kind(f"a number from {low:g} to {high:g}", check, float)


def choice(*names: str) -> Kind:
    return Kind("one of " + ", ".join(names), lambda value: _require(value in names, value), str.lower)


def _check_stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    _require(all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops), stops)
    return tuple(_require(len(stops) <= MAX_STOP_STRINGS, stops))


def _check_biases(value: Any) -> tuple[tuple[int, float], ...]:
    pairs = value.items() if isinstance(value, Mapping) else value
    biases = tuple((int(token), -math.inf if bias is False else float(bias)) for token, bias in pairs)
    return tuple(_require(all(token >= 0 and bias <= 1e30 for token, bias in biases), biases))


def _parse_bias(text: str) -> tuple[int, float]:
    sign = min(at for at in (text.find("+"), text.find("-")) if at > 0)
    return int(text[:sign]), float(text[sign:])


def _parse_switch(text: str) -> bool:
    on, off = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
    return _require(text.lower() in on + off, text.lower()) in on


TEXT = Kind("text or a path", lambda value: _require(isinstance(os.fspath(value), str), os.fspath(value)))
SWITCH = Kind("true or false", lambda value: _require(isinstance(value, bool), value), _parse_switch)
STOPS = Kind(f"up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH:,} characters", _check_stops, repeats=True)
BIASES = Kind("token ids with biases (a mapping; as a flag, ID+BIAS or ID-BIAS)", _check_biases, _parse_bias, True)
KV_TYPE = choice(*KV_TYPES)
MEBIBYTES = integer(0, 1 << 30)


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    aliases: tuple[str, ...]
    variable: str | None

    @property
    def flags(self) -> list[str]:
        """A switch that is on by default has the flag that turns it off."""
        own = ("--no-" if self.default is True else "--") + self.name.replace("_", "-")
        return sorted([*self.aliases, own], key=lambda flag: flag.startswith("--"))

    @property
    def keywords(self) -> list[str]:
        return [self.name, *(alias[2:].replace("-", "_") for alias in self.aliases if alias.startswith("--"))]

    @property
    def shows_default(self) -> bool:
        """Whether help should name the default: a switch's and an empty one say nothing."""
        return self.default not in (None, ()) and self.kind is not SWITCH

    def check(self, value: Any) -> Any:
        try:
            return self.kind.check(value)
        except (ValueError, TypeError, OverflowError):
            raise self.refusal(self.name, value) from None

    def parse(self, text: str, source: str) -> Any:
        """The value that `text` spells. `source` names the flag or variable that it came from."""
        try:
            value = self.kind.parse(text)
            self.kind.check([value] if self.kind.repeats else value)
        except (ValueError, TypeError, OverflowError):
            raise self.refusal(source, text) from None
        return value

    def from_environment(self) -> Any:
        text = os.environ.get(self.variable) if self.variable else None
        return self.parse(text, str(self.variable)) if text else None

    def refusal(self, source: str, value: Any) -> RequestError:
        return RequestError(f"{source} must be {self.kind.wants}, not {value!r:.80}")


def option(default: Any, kind: Kind, help: str, *aliases: str, env: str | None = None) -> Any:
    """Declares a field. Its long flag is its name, and `env` follows the prefix LLAMA_ARG_."""
    variable = env and "LLAMA_ARG_" + env
    return dataclasses.field(
        default=default, metadata={"kind": kind, "help": help, "aliases": aliases, "variable": variable}
    )


@dataclass(frozen=True)
class Group:
    """Options that belong together. Values are checked as they are set, and None leaves an option as it was."""

    @classmethod
    def options(cls) -> Iterator[Option]:
        return (Option(field.name, field.default, **field.metadata) for field in dataclasses.fields(cls))

    def take(self, keywords: dict[str, Any]) -> Self:
        """A copy with this group's options removed from `keywords` and applied."""
        changes = {}
        for option in self.options():
            given = {key: value for key in option.keywords if (value := keywords.pop(key, None)) is not None}
            if len(given) > 1:
                raise RequestError(f"{' and '.join(given)} are the same option; give one")
            for value in given.values():
                changes[option.name] = option.check(value)
        return dataclasses.replace(self, **changes)


def refuse_unknown(keywords: Mapping[str, Any], groups: Sequence[type[Group]]) -> None:
    known = [key for group in groups for option in group.options() for key in option.keywords]
    for name in keywords:
        if name not in known:
            hints = [f"; did you mean {close!r}?" for close in difflib.get_close_matches(name, known, n=1)]
            raise RequestError(f"unknown option {name!r}{''.join(hints)}")


@dataclass(frozen=True)
class ModelOptions(Group):
    """Model"""

    model: str | None = option(
        None, TEXT, "a GGUF file (the first part, if split), a folder or a hub name", "-m", env="MODEL"
    )
    hf_repo: str | None = option(None, TEXT, "REPO[:QUANT] on the Hugging Face hub", "-hf", env="HF_REPO")
    offline: bool = option(False, SWITCH, "use only models that are already cached", env="OFFLINE")
    threads: int = option(-1, integer(-1, 4096), "CPU threads; -1 or 0 is one a physical core", "-t", env="THREADS")
    rope_scaling: str | None = option(
        None, choice("none", "linear", "yarn"), "RoPE scaling, in place of the file's", env="ROPE_SCALING_TYPE"
    )
    rope_scale: float | None = option(None, number(0.001, 1e6), "the factor of RoPE scaling", env="ROPE_SCALE")
    yarn_orig_ctx: int | None = option(
        None, integer(1, MAX_CONTEXT), "the context that YaRN scales from", env="YARN_ORIG_CTX"
    )


@dataclass(frozen=True)
class EngineOptions(Group):
    """Engine"""

    ctx_size: int | None = option(
        None, integer(0, MAX_CONTEXT), "tokens in the shared pool; 0 is the trained length, and unset as much of that "
        "as fits", "-c", env="CTX_SIZE",
    )  # fmt: skip
    parallel: int = option(4, integer(1, 256), "sequences that run at once", "-np", env="N_PARALLEL")
    ubatch_size: int = option(512, integer(1, 16384), "most tokens in one step", "-ub", env="UBATCH")
    cache_type_k: str = option("f16", KV_TYPE, "type of the cached keys", "-ctk", env="CACHE_TYPE_K")
    cache_type_v: str = option("f16", KV_TYPE, "type of the cached values", "-ctv", env="CACHE_TYPE_V")
    fit_target: int | None = option(
        None, MEBIBYTES, "MiB that the plan leaves free; unset is up to 1024", "-fitt", env="FIT_TARGET"
    )
    fit_ctx: int = option(
        4096, integer(1, MAX_CONTEXT), "the least that an unset context shrinks to", "-fitc", env="FIT_CTX"
    )
    cache_ram: int | None = option(
        None, integer(-1, 1 << 30), "MiB of host memory for displaced prompts; -1 is all that is free, and unset up to "
        "8192", "-cram", env="CACHE_RAM",
    )  # fmt: skip
    checkpoint_ram: int | None = option(None, MEBIBYTES, "MiB for snapshots of recurrent state; unset is up to 2048")
    ctx_checkpoints: int = option(32, integer(0, 4096), "most snapshots on the device", "-ctxcp", env="CTX_CHECKPOINTS")
    checkpoint_min_step: int = option(
        8192,
        integer(32, MAX_CONTEXT),
        "tokens between snapshots in a long prompt",
        "-cms",
        env="CHECKPOINT_MIN_SPACING_NT",
    )


@dataclass(frozen=True)
class ChatOptions(Group):
    """Chat"""

    chat_template_file: str | None = option(
        None, TEXT, "a Jinja template, in place of the file's", env="CHAT_TEMPLATE_FILE"
    )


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
