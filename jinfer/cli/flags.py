"""Command-line flags, from the declaration of the options."""

import argparse
import collections
import difflib
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from jinfer.cli import launch
from jinfer.errors import RequestError
from jinfer.options.declare import Group, Option
from jinfer.options.model import ModelOptions
from jinfer.options.server import ServerOptions
from jinfer.options.variables import refuse_unknown_variables

LIBRARY_ONLY = {"logprobs"}  # no command has a place to show them
# A flag for one of these options overrides the variables for its rivals too.
_RIVALS = {
    "model": ("hf_repo", "hf_file"),
    "hf_repo": ("model",),
    "chat_template": ("chat_template_file",),
    "chat_template_file": ("chat_template",),
}


class Parser(argparse.ArgumentParser):
    """argparse gives the help and the positional arguments. Flags are read as llama-server reads them, since argparse
    takes `-ngl` for `-n gl` and `-p -x` for two flags."""

    def __init__(self, command: str, description: str, groups: Sequence[type[Group]]) -> None:
        super().__init__(prog=f"jinfer {command}", description=description, usage="%(prog)s [options]")
        self._runs_model = ModelOptions in groups
        self._options: dict[str, Option] = {}
        for group in groups:
            section = self.add_argument_group(group.__doc__)
            for option in (option for option in group.options() if option.name not in LIBRARY_ONLY):
                form: dict[str, Any] = {"action": "store_true"} if option.is_switch else {"metavar": "V"}
                section.add_argument(*option.flags, default=argparse.SUPPRESS, help=_help(option), **form)
                self._options |= dict.fromkeys(option.spellings, option)

    def keywords(self, arguments: Sequence[str]) -> dict[str, Any]:
        """The positional arguments, and the options that a flag or, failing that, an environment variable sets."""
        given: dict[str, Any] = {}
        others, words = [], collections.deque(arguments)
        while words:
            word = words.popleft()
            if word in ("-h", "--help") or not re.match(r"--?[A-Za-z]", word):
                others.append(word)
                continue
            flag, equals, text = word.partition("=")
            option = self._option(flag := flag.replace("_", "-"))
            if option.is_switch:
                value = option.switch(flag, text if equals else "on")
            else:
                value = option.parse(text if equals else self._next_value(option, flag, words), flag)
            given[option.name] = [*given.get(option.name, []), value] if option.kind.repeats else value
        given |= vars(self.parse_args(others))
        if self._runs_model:
            refuse_unknown_variables([ServerOptions, *launch.GROUPS])  # all commands share one environment
        settled = given.keys() | {rival for name in given for rival in _RIVALS.get(name, ())}
        variables = {o.name: o.from_environment() for o in self._options.values() if o.name not in settled}
        return {name: value for name, value in variables.items() if value is not None} | given

    def _option(self, flag: str) -> Option:
        if flag not in self._options:
            hints = [f"; did you mean {close}?" for close in difflib.get_close_matches(flag, self._options, 1, 0.8)]
            self.error(f"unknown flag {flag!r}{''.join(hints)}")
        return self._options[flag]

    def _next_value(self, option: Option, flag: str, words: collections.deque[str]) -> str:
        if option.kind.bare is not None and not (words and _is_value(option, words[0])):
            return option.kind.bare
        return words.popleft() if words else self.error(f"{flag} needs a value")

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message} (see `{self.prog} --help`)")


def _is_value(option: Option, word: str) -> bool:
    try:
        option.parse(word, option.name)
    except RequestError:
        return False
    return True


def _help(option: Option) -> str:
    default = [f"default {option.default_text}"] if option.shows_default else []
    notes = ", ".join(default + ([option.variable] if option.variable else []))
    return f"{option.help} ({notes})" if notes else option.help
