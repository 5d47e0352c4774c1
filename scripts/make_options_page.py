"""Prints docs/options.md from the declaration of the options."""

import importlib

from jinfer.cli.main import COMMANDS
from jinfer.options.declare import Option, OptionGroup

INTRODUCTION = """\
# Options

<!-- Made by: .venv/bin/python scripts/make_options_page.py > docs/options.md -->

The long flags in the sections Model, Engine, Speculative decoding, Devices, Chat and Sampling are also keywords of
`jinfer.LLM`, with `_` in place of `-`; `--no-name` is `name=False`. `jinfer.load` takes the model options, and each
call takes the sampling options. `logprobs` is only a keyword.

A request's value overrides a flag or a keyword of `LLM`. Those override the environment, which only the commands read,
and that overrides the sampling defaults in the model's file.

A long flag may be written with `_`, or as `--flag=value`. Every switch has the forms `--name` and `--no-name`. Its
variable takes `on`, `enabled`, `true` or `1`, and `off`, `disabled`, `false` or `0`. Setting `LLAMA_ARG_NO_NAME` to any
value also turns it off. A flag that takes on or off means on if it has no value. A `LLAMA_ARG_*` variable that is not
listed here is an error, unless it could only change the speed, the log or the web page.

| Variable | Meaning |
|---|---|
| `JINFER_CACHE` | The folder for models and compiled programs. The default is `~/.cache/jinfer`. |
| `JINFER_KERNELS` | Forces one of the [sets of kernels](guide/install.md#kernels), such as `reference`. |
| `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` | As in `huggingface_hub`. |
| `CXX`, `PYTHON` | The compiler and the Python that the scripts set up with. |"""


def row(option: Option) -> str:
    default = f"`{option.default_text}`" if option.shows_default else ""
    flags = ", ".join(f"`{flag}`" for flag in option.flags)
    variable = f"`{option.variable}`" if option.variable else ""
    return f"| {flags} | {option.help} | {'' if option.is_switch else option.kind.wants} | {default} | {variable} |"


def main() -> None:
    users: dict[type[OptionGroup], list[str]] = {}
    for command in COMMANDS:
        for group in importlib.import_module(f"jinfer.cli.{command}").GROUPS:
            users.setdefault(group, []).append(f"`{command}`")
    print(INTRODUCTION)
    for group, commands in sorted(users.items(), key=lambda item: not item[0].__module__.startswith("jinfer.options")):
        print(f"\n## {group.__doc__}\n\nFor {', '.join(commands)}.\n")
        print("| Flag | Meaning | Value | Default | Variable |\n|---|---|---|---|---|")
        print(*map(row, group.options()), sep="\n")


if __name__ == "__main__":
    main()
