"""What `serve` and `batch` do alike: from llama-server's flags to a running model."""

import logging
from typing import TYPE_CHECKING, Any

from jinfer.cli import devices
from jinfer.cli.log import LogOptions, set_up_log
from jinfer.cli.main import version
from jinfer.options.chat import ChatOptions
from jinfer.options.compatibility import Noted, Unsupported
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.text.template import read_template

if TYPE_CHECKING:
    from jinfer.engine.engine import Engine
    from jinfer.engine.prompts import Prompter

log = logging.getLogger(__name__)

GROUPS = (
    ModelOptions,
    EngineOptions,
    DraftOptions,
    *devices.GROUPS,
    ChatOptions,
    Sampling,
    LogOptions,
    Noted,
    Unsupported,
)


class Launch:
    """Making one checks every option, so that a mistake is refused before any download."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self._log, self._devices = LogOptions().take(keywords), DeviceOptions().take(keywords)
        set_up_log(self._log)
        self._listing = devices.Listing().take(keywords)
        self._model, self._engine = ModelOptions().take(keywords), EngineOptions().take(keywords)
        self._drafts, self._chat = DraftOptions().take(keywords), ChatOptions().take(keywords)
        noted = Noted().take(keywords)
        Unsupported().take(keywords)
        self._sampling = dict(keywords)
        Sampling().take(keywords)
        if self._chat.chat_template_file:
            read_template(self._chat.chat_template_file)
        for option in Noted.options():
            if getattr(noted, option.name) is not None:
                log.info("--%s has no effect: %s", option.name.replace("_", "-"), option.help)

    @property
    def model_name(self) -> str:
        return self._model.model or self._model.hf_repo or ""

    def inform(self) -> bool:
        """Answers the flags that only ask a question. True if there was one."""
        if self._log.version:
            print(version())
        return self._listing.answer() or self._log.version

    @property
    def options(self) -> tuple[ModelOptions, EngineOptions, DraftOptions, DeviceOptions]:
        return self._model, self._engine, self._drafts, self._devices

    def start(self) -> "Prompter":
        from jinfer.engine.loading import start_engine

        return self.prompter_for(start_engine(*self.options))

    def prompter_for(self, engine: "Engine") -> "Prompter":
        from jinfer.engine.loading import suggested_sampling
        from jinfer.engine.prompts import Prompter

        return Prompter(engine, self._chat, suggested_sampling(engine.model.header).take(self._sampling))
