"""The log of a command that runs for long."""

import logging
from dataclasses import dataclass

from jinfer.options.declare import SWITCH, TEXT, Group, integer, option

_LEVELS = logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG, logging.DEBUG


@dataclass(frozen=True)
class LogOptions(Group):
    """Log"""

    log_verbosity: int = option(
        3, integer(0, 5), "1 is errors, 2 warnings, 3 news, and more is details", "-lv", "--verbosity",
        env="LOG_VERBOSITY",
    )  # fmt: skip
    verbose: bool = option(False, SWITCH, "log everything", "-v", "--log-verbose")
    log_file: str | None = option(None, TEXT, "append the log to this file too", env="LOG_FILE")
    version: bool = option(False, SWITCH, "print the version and end")


def set_up_log(options: LogOptions) -> None:
    log = logging.getLogger("jinfer")
    log.setLevel(logging.DEBUG if options.verbose else _LEVELS[options.log_verbosity])
    if options.log_file:
        handler = logging.FileHandler(options.log_file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
