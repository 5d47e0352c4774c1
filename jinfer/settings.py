"""The options of a model that is about to run, for the library and the commands. It imports no JAX until the start."""

from typing import TYPE_CHECKING, Any, NamedTuple

from jinfer.errors import RequestError
from jinfer.options.chat import ChatOptions
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import FILE_KEYS, Sampling
from jinfer.text.templates.template import read_template

if TYPE_CHECKING:
    from jinfer.engine.engine import Engine
    from jinfer.frontend.input_processor import InputProcessor
    from jinfer.weights.header import Header


class Options(NamedTuple):
    """The options that shape an engine."""

    model: ModelOptions
    engine: EngineOptions
    drafts: DraftOptions
    devices: DeviceOptions


class Settings:
    """Holds and checks every option, so that a mistake is refused before any download."""

    def __init__(self, keywords: dict[str, Any]) -> None:
        self.options = Options(
            ModelOptions().take(keywords),
            EngineOptions().take(keywords),
            DraftOptions().take(keywords),
            DeviceOptions().take(keywords),
        )
        self.chat = ChatOptions().take(keywords)
        self._sampling = dict(keywords)  # they go over the file's suggestions, which are not yet known
        Sampling().take(keywords)
        read_template(self.chat)

    def start_engine(self) -> "Engine":
        from jinfer.loading import start_engine

        return start_engine(*self.options)

    def input_processor_for(self, engine: "Engine", *, opens_files: bool = False) -> "InputProcessor":
        from jinfer.frontend.input_processor import InputProcessor

        return InputProcessor(engine, self.chat, self.sampling_for(engine.model.header), opens_files=opens_files)

    def sampling_for(self, header: "Header") -> Sampling:
        return suggested_sampling(header).take(dict(self._sampling))


def suggested_sampling(header: "Header") -> Sampling:
    """Returns the built-in sampling defaults, overridden by those that the file suggests.

    A file's Mirostat is refused later, unless the user overrides it.
    """
    try:
        return Sampling(mirostat=header.get("general.sampling.mirostat", int, 0)).take(
            {name: header.metadata.get(f"general.sampling.{key}") for name, key in FILE_KEYS.items()}
        )
    except RequestError as error:
        raise header.error(f"in its sampling defaults, {error}") from None
