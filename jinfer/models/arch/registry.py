"""The architectures that jinfer knows."""

from collections.abc import Callable
from functools import partial

from jinfer.models.arch import llama, qwen2, qwen3, qwen3moe, qwen4exp, qwen35
from jinfer.models.specs import ModelSpec
from jinfer.weights.header import Header

# By the value of general.architecture.
ARCHITECTURES: dict[str, Callable[[Header], ModelSpec]] = {
    "llama": llama.read_spec,
    "qwen2": qwen2.read_spec,
    "qwen3": qwen3.read_spec,
    "qwen3moe": qwen3moe.read_spec,
    "qwen35": qwen35.read_spec,
    "qwen35moe": partial(qwen35.read_spec, has_experts=True),
    "qwen4exp": qwen4exp.read_spec,
}


def read_spec(header: Header) -> ModelSpec:
    """Describes the file of a model, or of an MTP sidecar."""
    name = header.get("general.architecture", str)
    if name not in ARCHITECTURES:
        raise header.error(f"unknown architecture {name!r:.80}; jinfer knows {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name](header)


def is_dflash(header: Header) -> bool:
    return header.get("general.architecture", str) == "dflash"


def model_spec(header: Header) -> ModelSpec:
    """Describes a model that can run by itself, and refuses the file of a draft head."""
    if is_dflash(header):
        raise header.error("a DFlash drafter, which cannot run alone; give it as -md, and its model as -m")
    spec = read_spec(header)
    if spec.is_mtp_sidecar:
        raise header.error("an MTP sidecar, which cannot run alone; give it as -md, and its model as -m")
    return spec
