"""The means to declare an option: its kind of value, its spellings, and its group."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jinfer.errors import RequestError

MAX_CONTEXT = 1 << 24
PREFIX = "LLAMA_ARG_"
ON = "on", "enabled", "true", "1"
OFF = "off", "disabled", "false", "0"
_BAD_VALUE = ValueError, TypeError, OverflowError
_NEGATIONS = "--no-", "-no-"


class UnsupportedError(Exception):
    """A value that llama-server takes and jinfer does not. The message says why."""


@dataclass(frozen=True)
class Kind:
    """A type of value. `check` returns its normal form, or raises UnsupportedError or one of `_BAD_VALUE`."""

    wants: str  # describes the valid values, for the help and for errors
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = str  # from a flag's or a variable's text
    repeats: bool = False  # the flag may be given several times, which makes a list
    bare: str | None = None  # what the flag means when no such value follows it


def require(condition: bool, value: Any) -> Any:
    """Returns the value if the condition holds, and otherwise raises a ValueError."""
    if not condition:
        raise ValueError
    return value


def integer(low: int, high: int) -> Kind:
    def check(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(require(whole and low <= value <= high, value))

    return Kind(f"a whole number from {low:,} to {high:,}", check, int)


def number(low: float, high: float) -> Kind:
    def check(value: Any) -> float:
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return float(require(real and low <= float(value) <= high, value))

    return Kind(f"a number from {low:g} to {high:g}", check, float)


def choice(*names: str) -> Kind:
    return Kind("one of " + ", ".join(names), lambda value: require(value in names, value), str.lower)


def string(max_length: int) -> Kind:
    return Kind(
        f"text of up to {max_length:,} characters",
        lambda value: require(isinstance(value, str) and len(value) <= max_length, value),
    )


def _parse_switch(text: str) -> bool:
    word = text.lower()
    return bool(require(word in ON + OFF, word in ON))


def _check_names(value: Any) -> tuple[str, ...]:
    text = value if isinstance(value, str) else ",".join(value)
    names = [name.strip() for name in text.split(",") if name.strip()]
    return tuple(require(bool(names), names))


def _check_on_off(value: Any) -> bool:
    return _parse_switch(value) if isinstance(value, str) else require(isinstance(value, bool), value)


def _check_on_off_auto(value: Any) -> bool | None:
    return None if str(value).lower() in ("auto", "-1") else _check_on_off(value)


NAMES = Kind("a comma-separated list", _check_names)
TEXT = Kind("text or a path", lambda value: require(isinstance(os.fspath(value), str), os.fspath(value)))
SWITCH = Kind("true or false", lambda value: require(isinstance(value, bool), value), _parse_switch)
ON_OFF = Kind("on or off", _check_on_off, bare="on")
ON_OFF_AUTO = Kind("on, off or auto", _check_on_off_auto, bare="on")


@dataclass(frozen=True)
class Option:
    """A field of an OptionGroup, with its flags, keywords and environment variables."""

    name: str
    default: Any
    kind: Kind
    help: str
    aliases: tuple[str, ...]
    variable: str | None

    @property
    def is_switch(self) -> bool:
        return self.kind.parse is _parse_switch

    @property
    def flags(self) -> list[str]:
        """The flags that help shows. For a switch that is on by default, that is the one that turns it off."""
        prefix = "--no-" if self.is_switch and self.default else "--"
        own = prefix + self.name.replace("_", "-")
        return sorted([*self.aliases, own], key=lambda flag: flag.startswith("--"))

    @property
    def spellings(self) -> list[str]:
        """All the flags that are accepted, which include the one that sets a switch to its default."""
        name = self.name.replace("_", "-")
        return self.flags + ([f"--{name}", f"--no-{name}"] if self.is_switch else [])

    @property
    def keywords(self) -> list[str]:
        long = (alias for alias in self.aliases if alias.startswith("--") and not alias.startswith(_NEGATIONS))
        return [self.name, *(alias[2:].replace("-", "_") for alias in long)]

    @property
    def variables(self) -> list[str]:
        """Its variable, then for a switch the negation, which turns it off whatever its value, as in llama-server."""
        if self.variable is None:
            return []
        return [self.variable, self.variable.replace(PREFIX, f"{PREFIX}NO_")] if self.is_switch else [self.variable]

    @property
    def shows_default(self) -> bool:
        """Whether help should name the default: a switch's and an empty one say nothing."""
        return self.default not in (None, ()) and not self.is_switch

    @property
    def default_text(self) -> str:
        if isinstance(self.default, tuple):
            return ",".join(map(str, self.default))
        if isinstance(self.default, bool):
            return "on" if self.default else "off"
        return str(self.default)

    def check(self, value: Any) -> Any:
        try:
            return self.kind.check(value)
        except _BAD_VALUE:
            raise self.refusal(self.name, value) from None
        except UnsupportedError as reason:
            raise RequestError(f"{self.name}: {reason}") from None

    def parse(self, text: str, source: str) -> Any:
        """Returns the value that `text` spells. `source` names the flag or variable that it came from."""
        try:
            value = self.kind.parse(text)
            self.kind.check([value] if self.kind.repeats else value)
        except _BAD_VALUE:
            raise self.refusal(source, text) from None
        except UnsupportedError as reason:
            raise RequestError(f"{source}: {reason}") from None
        return value

    def switch(self, flag: str, text: str) -> bool:
        """Returns a switch's value when `flag`, which may be a negation, is given `text`."""
        given = dataclasses.replace(self, kind=SWITCH).parse(text, flag)
        if flag.startswith(_NEGATIONS):
            given = not given
        return bool(self.parse(str(given), flag))

    def from_environment(self) -> Any:
        for negation in self.variables[1:]:
            if negation in os.environ:
                return self.parse("off", negation)
        text = os.environ.get(self.variable) if self.variable else None
        return self.parse(text, str(self.variable)) if text else None

    def refusal(self, source: str, value: Any) -> RequestError:
        return RequestError(f"{source} must be {self.kind.wants}, not {value!r:.80}")


def option(default: Any, kind: Kind, help: str, *aliases: str, env: str | None = None) -> Any:
    """Declares a field. Its long flag is its name, and `env` follows the prefix LLAMA_ARG_ unless it has one."""
    variable = env if env is None or env.startswith("LLAMA_") else PREFIX + env
    return dataclasses.field(
        default=default, metadata={"kind": kind, "help": help, "aliases": aliases, "variable": variable}
    )


@dataclass(frozen=True)
class OptionGroup:
    """A dataclass of related options. A subclass's docstring is its heading in the help."""

    @classmethod
    def options(cls) -> Iterator[Option]:
        return (Option(field.name, field.default, **field.metadata) for field in dataclasses.fields(cls))

    def take(self, keywords: dict[str, Any]) -> Self:
        """Removes this group's options from `keywords`, and returns a copy with them applied. None changes nothing."""
        changes = {}
        for option in self.options():
            popped = {key: keywords.pop(key, None) for key in option.keywords}
            given = {key: value for key, value in popped.items() if value is not None}
            if len(given) > 1:
                raise RequestError(f"{' and '.join(given)} are the same option; give one")
            for value in given.values():
                changes[option.name] = option.check(value)
        return dataclasses.replace(self, **changes)


def refuse_unknown(keywords: Mapping[str, Any], groups: Sequence[type[OptionGroup]]) -> None:
    known = [key for group in groups for option in group.options() for key in option.keywords]
    for name in keywords:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise RequestError(f"unknown option {name!r}{hint}")
