"""Prints docs/options.md from the declaration of the options."""

import importlib

from jinfer.cli.main import COMMANDS
from jinfer.options.declare import Group, Option

INTRODUCTION = """\
# Options

<!-- Made by: .venv/bin/python scripts/make_options_page.py > docs/options.md -->

A long flag with `_` for `-` is a keyword of `jinfer.LLM`, in the sections Model, Engine, Speculation, Devices, Chat
and Sampling. `jinfer.load` takes the model options, and `chat`, `generate` and `stream` take the sampling options.
A call's keyword wins over a flag or the constructor's keyword, then come the environment (for commands only), the
file's suggested sampling, and the default. `logprobs` is a keyword only.

In a long flag, `_` is the same as `-`, and `--flag=value` works too. A switch answers to both `--name` and `--no-name`,
and its variable takes `on`, `enabled`, `true` or `1`, and `off`, `disabled`, `false` or `0`. A flag that takes on or
off means on if it has no value. `LLAMA_ARG_NO_NAME`, with any value, turns a switch off. A `LLAMA_ARG_*` variable that
is not listed here stops a command that runs a model, unless it could only change the speed, the log or the web page.

| Variable | Meaning |
|---|---|
| `JINFER_CACHE` | The folder for models and compiled programs. The default is `~/.cache/jinfer`. |
| `JINFER_KERNELS` | Forces one of the sets of kernels in [Architecture](architecture.md), such as `reference`. |
| `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` | As in `huggingface_hub`. |
| `CXX`, `PYTHON` | The compiler and the Python that the scripts set up with. |"""


def row(option: Option) -> str:
    default = f"`{option.default_text}`" if option.shows_default else ""
    flags = ", ".join(f"`{flag}`" for flag in option.flags)
    variable = f"`{option.variable}`" if option.variable else ""
    return f"| {flags} | {option.help} | {'' if option.is_switch else option.kind.wants} | {default} | {variable} |"


def main() -> None:
    users: dict[type[Group], list[str]] = {}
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
