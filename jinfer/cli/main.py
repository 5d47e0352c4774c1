"""Runs the subcommand, and turns every expected failure into a one-line error."""

import faulthandler
import importlib
import importlib.metadata
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from typing import NoReturn

from jinfer.cli.memory import check_limits, describe_limits
from jinfer.cli.signals import Signalled, unwind_on_signals
from jinfer.errors import JinferError, RequestError

log = logging.getLogger("jinfer")
_exit_lock = threading.RLock()

COMMANDS = {
    "chat": "one reply, or a conversation",
    "serve": "HTTP and gRPC, in place of llama-server",
    "batch": "a file of requests to a file of results",
    "convert": "a safetensors repository or folder to GGUF",
    "plan": "how much memory a model would take",
    "bench": "the speed of prefill and decode",
    "perplexity": "the quality of a model on a text",
    "doctor": "tests that tell bad hardware from bad software",
}


def version() -> str:
    return f"jinfer {importlib.metadata.version('jinfer')}"


def run(arguments: list[str]) -> None:
    command = arguments[0] if arguments else "--help"
    if command in ("-h", "--help"):
        print("usage: jinfer COMMAND [options]\n\nRuns GGUF language models.\n")
        print(*(f"  {name:<12}{job}" for name, job in COMMANDS.items()), sep="\n")
        print("\n`jinfer COMMAND --help` lists a command's options.")
    elif command == "--version":
        print(version())
    elif command in COMMANDS:
        check_limits()
        importlib.import_module(f"jinfer.cli.{command}").run(arguments[1:])
    else:
        raise RequestError(f"unknown command {command!r}; the commands are {', '.join(COMMANDS)}")


def main() -> NoReturn:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    faulthandler.enable()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        unwind_on_signals()
        run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt as interruption:
        number = signal.Signals(interruption.args[0]) if isinstance(interruption, Signalled) else signal.SIGINT
        exit_now("interrupted" if number == signal.SIGINT else f"ended by {number.name}", 128 + number)
    except BrokenPipeError:
        exit_now(None, 128 + signal.SIGPIPE)
    except (JinferError, OSError) as error:
        message = f"error: {error}"
        if "memory" in str(error) and (limits := describe_limits()):
            message += f"; {limits}"
        exit_now(message, 2 if isinstance(error, RequestError) else 1)
    except Exception as error:
        # Under a limit on memory, libraries fail in many ways: an import, a new thread, a compilation.
        limits = describe_limits()
        if not (limits or isinstance(error, MemoryError)):
            raise
        log.debug("the command failed", exc_info=True)
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")
        exit_now(f"error: {cause:.300}; {limits or 'the machine is out of memory'}", 1)
    sys.exit(0)


def exit_now(message: str | None, status: int) -> NoReturn:
    """Logs a message and ends the process. Any thread may call it, and only the first call counts."""
    _exit_lock.acquire()
    if message:
        line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)  # a file's name can hold anything
        log.critical("jinfer: %s", line)
    os._exit(status)  # without waiting for a step that may take minutes
