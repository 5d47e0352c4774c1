"""Sets up the log of a long-running command."""

import contextlib
import logging
import sys
from dataclasses import dataclass

from jinfer.options.declare import SWITCH, TEXT, OptionGroup, integer, option

_LEVELS = logging.CRITICAL, logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG, logging.DEBUG


@dataclass(frozen=True)
class LogOptions(OptionGroup):
    """Log"""

    log_verbosity: int = option(
        3, integer(0, 5), "1 is errors, 2 warnings, 3 news, and more is details", "-lv", "--verbosity",
        env="LOG_VERBOSITY",
    )  # fmt: skip
    verbose: bool = option(False, SWITCH, "log everything", "-v", "--log-verbose")
    log_file: str | None = option(None, TEXT, "append the log to this file too", env="LOG_FILE")
    version: bool = option(False, SWITCH, "print the version and end")


class _LogFile(logging.FileHandler):
    """Says once that it cannot write, where logging would print a traceback for each line. It goes on trying."""

    _has_failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            with contextlib.suppress(OSError):
                print(f"cannot write the log to {self.baseFilename}: {error.strerror}", file=sys.stderr)


def set_up_log(options: LogOptions) -> None:
    log = logging.getLogger("jinfer")
    log.setLevel(logging.DEBUG if options.verbose else _LEVELS[options.log_verbosity])
    if options.log_file:
        handler = _LogFile(options.log_file, encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
