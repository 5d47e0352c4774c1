"""Carries a checkpoint's sampling defaults into its GGUF file, under the keys that llama.cpp reads."""

import logging

from gguf import GGUFWriter

from jinfer.errors import RequestError
from jinfer.hub.checkpoint import HFConfig
from jinfer.options.sampling import FILE_KEYS, Sampling

log = logging.getLogger(__name__)


def add_sampling_defaults(writer: GGUFWriter, config: HFConfig) -> None:
    """Writes the values of generation_config.json. An invalid one is left out, or the file would fail to load."""
    generation = HFConfig.read(config.path.with_name("generation_config.json"), optional=True)
    for option in Sampling.options():
        if option.name not in FILE_KEYS:
            continue
        key = FILE_KEYS[option.name]
        names = [key, option.name]
        if option.name == "repeat_penalty":
            names.append("repetition_penalty")
        given = [generation.values[name] for name in names if generation.values.get(name) is not None]
        if not given:
            continue
        try:
            value = option.check(given[0])
        except RequestError as error:
            log.warning("%s: a sampling default is left out, since %s", generation.path, error)
            continue
        if isinstance(value, int):
            writer.add_int32(f"general.sampling.{key}", value)
        elif isinstance(value, float):
            writer.add_float32(f"general.sampling.{key}", value)
        else:
            writer.add_string(f"general.sampling.{key}", ";".join(value))
