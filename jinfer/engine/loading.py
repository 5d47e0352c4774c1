"""From a name and keywords to a model."""

import os
from typing import Any

from jinfer.errors import RequestError
from jinfer.hub.resolve import resolve
from jinfer.models.model import Model, load_model
from jinfer.options import ModelOptions, Sampling, refuse_unknown
from jinfer.weights.header import Header, read_header

_SUGGESTED = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "penalty_repeat",
}


def load(model: str | os.PathLike[str] | None = None, **options: Any) -> Model:
    """Loads a GGUF file, a folder or a hub name as a pure function. The keywords are the model options."""
    refuse_unknown(options, [ModelOptions])
    return open_model(ModelOptions().take({**options, "model": model}))


def open_model(options: ModelOptions) -> Model:
    return load_model(read_header(resolve(options.model, options.hf_repo, offline=options.offline)), options)


def suggested_sampling(header: Header) -> Sampling:
    """The built-in defaults, under those that the file suggests."""
    try:
        return Sampling().take(
            {name: header.metadata.get(f"general.sampling.{key}") for name, key in _SUGGESTED.items()}
        )
    except RequestError as error:
        raise header.error(f"in its sampling defaults, {error}") from None
