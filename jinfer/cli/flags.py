"""Parses command-line flags, which are made from the declarations of the options."""

import argparse
import collections
import difflib
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from jinfer.cli import launch
from jinfer.errors import RequestError
from jinfer.options.declare import Option, OptionGroup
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
    """Reads flags as llama-server does.

    argparse gives only the help and the positional arguments, since it takes `-ngl` for `-n gl`, and `-p -x` for two
    flags.
    """

    def __init__(self, command: str, description: str, groups: Sequence[type[OptionGroup]]) -> None:
        super().__init__(prog=f"jinfer {command}", description=description, usage="%(prog)s [options]")
        self._runs_model = ModelOptions in groups
        self._options: dict[str, Option] = {}
        for group in groups:
            section = self.add_argument_group(group.__doc__)
            for option in group.options():
                if option.name in LIBRARY_ONLY:
                    continue
                style: dict[str, Any] = {"action": "store_true"} if option.is_switch else {"metavar": "V"}
                section.add_argument(*option.flags, default=argparse.SUPPRESS, help=_help(option), **style)
                self._options |= dict.fromkeys(option.spellings, option)

    def keywords(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Gives the positional arguments, and the options set by a flag or, failing that, an environment variable."""
        given: dict[str, Any] = {}
        others = []
        words = collections.deque(arguments)
        while words:
            word = words.popleft()
            if word in ("-h", "--help") or not re.match(r"--?[A-Za-z]", word):
                others.append(word)
                continue
            flag, equals, text = word.partition("=")
            flag = flag.replace("_", "-")
            option = self._option(flag)
            if option.is_switch:
                value = option.switch(flag, text if equals else "on")
            else:
                value = option.parse(text if equals else self._next_value(option, flag, words), flag)
            given[option.name] = [*given.get(option.name, []), value] if option.kind.repeats else value
        given |= vars(self.parse_args(others))
        if self._runs_model:
            refuse_unknown_variables([ServerOptions, *launch.GROUPS])  # all commands share one environment
        settled = given.keys() | {rival for name in given for rival in _RIVALS.get(name, ())}
        unset = [option for option in self._options.values() if option.name not in settled]
        variables = {option.name: option.from_environment() for option in unset}
        return {name: value for name, value in variables.items() if value is not None} | given

    def _option(self, flag: str) -> Option:
        if flag not in self._options:
            matches = difflib.get_close_matches(flag, self._options, n=1, cutoff=0.8)
            hint = f"; did you mean {matches[0]}?" if matches else ""
            self.error(f"unknown flag {flag!r}{hint}")
        return self._options[flag]

    def _next_value(self, option: Option, flag: str, words: collections.deque[str]) -> str:
        if option.kind.bare is not None and not (words and _is_value(option, words[0])):
            return option.kind.bare
        if not words:
            self.error(f"{flag} needs a value")
        return words.popleft()

    def error(self, message: str) -> NoReturn:
        raise RequestError(f"{message} (see `{self.prog} --help`)")


def _is_value(option: Option, word: str) -> bool:
    try:
        option.parse(word, option.name)
    except RequestError:
        return False
    return True


def _help(option: Option) -> str:
    notes = []
    if option.shows_default:
        notes.append(f"default {option.default_text}")
    if option.variable:
        notes.append(option.variable)
    return f"{option.help} ({', '.join(notes)})" if notes else option.help
