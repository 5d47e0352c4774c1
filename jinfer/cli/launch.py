"""Starts a model from llama-server's flags, for `serve` and `batch`."""

import logging
from typing import TYPE_CHECKING, Any

from jinfer.cli import devices
from jinfer.cli.log import LogOptions, set_up_log
from jinfer.cli.main import version
from jinfer.options.chat import ChatOptions
from jinfer.options.compatibility import IgnoredOptions, UnsupportedOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.options.variables import harmless_variables
from jinfer.settings import Settings

if TYPE_CHECKING:
    from jinfer.frontend.input_processor import InputProcessor

log = logging.getLogger(__name__)

GROUPS = (
    ModelOptions,
    EngineOptions,
    DraftOptions,
    *devices.GROUPS,
    ChatOptions,
    Sampling,
    LogOptions,
    IgnoredOptions,
    UnsupportedOptions,
)


class Launcher(Settings):
    """Adds the flags that only a command has to the settings, sets up the log, and starts the engine."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._log = LogOptions().take(keywords)
        set_up_log(self._log)
        self._listing = devices.Listing().take(keywords)
        ignored = IgnoredOptions().take(keywords)
        UnsupportedOptions().take(keywords)
        super().__init__(keywords)
        for option in IgnoredOptions.options():
            if getattr(ignored, option.name) is not None:
                log.info("--%s has no effect: %s", option.name.replace("_", "-"), option.help)
        for variable in harmless_variables():
            log.info("%s has no effect", variable)

    @property
    def model_name(self) -> str:
        return self.options.model.model or self.options.model.hub_name or ""

    def print_info_if_asked(self) -> bool:
        """Prints what --version and --list-devices ask for, and tells whether either is set."""
        if self._log.version:
            print(version())
        return self._listing.print_if_asked() or self._log.version

    def start(self) -> "InputProcessor":
        return self.input_processor_for(self.start_engine())
