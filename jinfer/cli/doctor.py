"""`jinfer doctor` tests the hardware, and writes a report."""

import contextlib
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from jinfer.cli.devices import Listing
from jinfer.cli.flags import Parser
from jinfer.errors import JinferError
from jinfer.options.declare import NAMES, TEXT, OptionGroup, integer, number, option


@dataclass(frozen=True)
class Doctor(OptionGroup):
    """Testing the hardware"""

    device: tuple[str, ...] = option(
        (), NAMES, "the GPUs to test after the host, by name or PCI address; unset is all, and CPU or none is the "
        "host alone", "-dev", env="DEVICE",
    )  # fmt: skip
    seconds: float = option(60.0, number(0, 604800), "how long to load each device; every test runs at least once")
    memory: int | None = option(
        None, integer(1, 1 << 30), "the most MiB to test on a device; unset is a GPU's free memory, and half of the "
        "host's up to 4096",
    )  # fmt: skip
    report: str = option("jinfer-doctor.txt", TEXT, "the file for the report")


GROUPS = Doctor, Listing


def run(arguments: list[str]) -> None:
    keywords = Parser("doctor", "Tells bad hardware from bad software.", GROUPS).keywords(arguments)
    if Listing().take(keywords).print_if_asked():
        return
    options = Doctor().take(keywords)

    from jinfer.doctor.runner import DiagnosticRunner, list_gpus
    from jinfer.doctor.verdicts import GOOD
    from jinfer.doctor.versions import describe_machine

    gpus = list_gpus(options.device)
    with Path(options.report).open("w", encoding="utf-8", errors="backslashreplace") as report:
        say = functools.partial(_say, report)
        say("Versions\n" + "".join(f"  {name:<10}  {fact}\n" for name, fact in describe_machine()))
        max_bytes = options.memory << 20 if options.memory else None
        verdicts = DiagnosticRunner(options.seconds, max_bytes, say).verdicts(gpus)
        say("\nVerdicts\n" + "".join(f"  {label}: {verdict}\n" for label, verdict in verdicts.items()))
    print(f"\nAttach {options.report} to a bug report.", flush=True)
    failed = [f"{label}: {verdict.word}" for label, verdict in verdicts.items() if verdict.word != GOOD]
    if failed:
        raise JinferError("; ".join(failed))


def _say(report: TextIO, text: str) -> None:
    """Prints text without the home folder's name, and syncs it to the report, as bad hardware may stop the machine."""
    home = os.environ.get("HOME", "").rstrip("/")
    if len(home) > 1:
        text = text.replace(f"{home}/", "~/")
    for file in (report, sys.stdout):
        print(text, end="", file=file, flush=True)
    with contextlib.suppress(OSError):  # it is not a plain file
        os.fsync(report.fileno())
