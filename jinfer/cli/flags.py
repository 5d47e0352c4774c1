"""Command-line flags, from the declaration of the options."""

import argparse
import difflib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jinfer.errors import RequestError
from jinfer.options import SWITCH, Group, Option

LIBRARY_ONLY = {"logprobs"}  # no command has a place to show them


class Parser(argparse.ArgumentParser):
    """Reads flags as llama-server does, and raises RequestError where argparse would print its usage."""

    def __init__(self, command: str, description: str, groups: Sequence[type[Group]]) -> None:
        super().__init__(prog=f"jinfer {command}", description=description, usage="%(prog)s [options]")
        self._options: list[Option] = []
        for group in groups:
            section = self.add_argument_group(group.__doc__)
            for option in group.options():
                if option.name not in LIBRARY_ONLY:
                    section.add_argument(*option.flags, dest=option.name, help=_help(option), **_action(option))
                    self._options.append(option)

    def keywords(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The options that a flag or, failing that, an environment variable sets."""
        flags = {
            name: value
            for name, value in vars(self.parse_args([*self._normal(arguments)])).items()
            if value is not None
        }
        settled = flags.keys() | ({"model", "hf_repo"} if flags.keys() & {"model", "hf_repo"} else set())
        variables = {option.name: option.from_environment() for option in self._options if option.name not in settled}
        return {name: value for name, value in variables.items() if value is not None} | flags

    def _normal(self, arguments: Sequence[str]) -> Iterator[str]:
        """Joins each flag to its value. argparse alone reads `-ngl` as `-n gl`, and `-p -x` as two flags."""
        known = {flag: option for option in self._options for flag in option.flags}
        words = iter(arguments)
        for word in words:
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-")
            if word in ("-h", "--help") or not re.match(r"--?[A-Za-z]", word):
                yield word
            elif flag not in known:
                hints = [f"; did you mean {close}?" for close in difflib.get_close_matches(flag, known, 1, 0.8)]
                self.error(f"unknown flag {flag!r}{''.join(hints)}")
            elif known[flag].kind is SWITCH or equals:
                yield flag + equals + value
            elif (following := next(words, None)) is None:
                self.error(f"{flag} needs a value")
            else:
                yield f"{known[flag].flags[-1]}={following}"

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message} (see `{self.prog} --help`)")


def _action(option: Option) -> dict[str, Any]:
    if option.kind is SWITCH:
        return {"action": "store_const", "const": True}
    parse = functools.partial(_parse, option)
    return {"action": "append" if option.kind.repeats else "store", "type": parse, "metavar": "V"}


def _parse(option: Option, text: str) -> Any:
    try:
        return option.parse(text, "it")
    except RequestError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _help(option: Option) -> str:
    default = [] if option.default in (None, ()) or option.kind is SWITCH else [f"default {option.default}"]
    notes = ", ".join(default + ([option.variable] if option.variable else []))
    return f"{option.help} ({notes})" if notes else option.help
