"""The architectures that jinfer knows."""

from collections.abc import Callable
from typing import NamedTuple

from jinfer.models.arch import llama, qwen2, qwen3, qwen4exp, qwen4exp_sizes, qwen35
from jinfer.models.config import Config, read_config
from jinfer.models.decoder import Params
from jinfer.models.draft import mtp
from jinfer.models.loader import WeightLoader
from jinfer.options.model import ModelOptions
from jinfer.weights.header import Header


class Architecture(NamedTuple):
    load_params: Callable[[WeightLoader, ModelOptions], Params]
    hybrid: bool = False
    mixture: bool = False
    extend: Callable[[Header, Config], Config] = lambda _, config: config  # with the sizes that only it has


ARCHITECTURES = {
    "llama": Architecture(llama.load_params),
    "qwen2": Architecture(qwen2.load_params),
    "qwen3": Architecture(qwen3.load_params),
    "qwen35": Architecture(qwen35.load_params, hybrid=True),
    "qwen35moe": Architecture(qwen35.load_params, hybrid=True, mixture=True),
    "qwen4exp": Architecture(qwen4exp.load_params, hybrid=True, mixture=True, extend=qwen4exp_sizes.extend),
}


def config_of(header: Header) -> Config:
    """The sizes of a model that can run by itself."""
    if is_dflash(header):
        raise header.error("a DFlash drafter, which cannot run alone; give it as -md, and its model as -m")
    if is_sidecar(header, config := sizes_of(header)):
        raise header.error("an MTP sidecar, which cannot run alone; give it as -md, and its model as -m")
    return config


def is_dflash(header: Header) -> bool:
    return header.get("general.architecture", str) == "dflash"


def is_sidecar(header: Header, config: Config) -> bool:
    first = "blk.0.hc_attn_norm.weight" if config.streams else "blk.0.attn_norm.weight"
    return mtp.has_block(header, config) and first not in header.tensors


def sizes_of(header: Header) -> Config:
    if (name := header.get("general.architecture", str)) not in ARCHITECTURES:
        raise header.error(f"unknown architecture {name!r:.80}; jinfer knows {', '.join(ARCHITECTURES)}")
    _, hybrid, mixture, extend = ARCHITECTURES[name]
    return extend(header, read_config(header, hybrid, mixture))
