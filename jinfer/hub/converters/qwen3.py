"""Converts dense Qwen3 checkpoints."""

from collections.abc import Iterator

from gguf import GGUFWriter

from jinfer.hub.checkpoint import HFConfig
from jinfer.hub.converters.decoder import convert_decoder
from jinfer.hub.weights import Weight


def convert(writer: GGUFWriter, config: HFConfig) -> Iterator[Weight]:
    return convert_decoder(writer, config, qk_norm=True, default_head_size=128)
