"""The options that choose devices, and divide a model among them by pipeline or tensor parallelism."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from jinfer.options.declare import (
    MAX_CONTEXT,
    NAMES,
    ON_OFF,
    SWITCH,
    Kind,
    OptionGroup,
    choice,
    integer,
    option,
    require,
)

ALL_LAYERS = MAX_CONTEXT  # more than any model has
_COUNT = integer(-1, MAX_CONTEXT)
_MODE = choice("none", "layer", "tensor", "row")


def _parse_count(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _check_layers(value: Any) -> int | None:
    """Checks a number of layers. llama-server also spells auto and all as -1 and -2."""
    if value in ("auto", -1):
        return None
    if value in ("all", -2):
        return ALL_LAYERS
    return int(_COUNT.check(value))


def _check_shares(value: Any) -> tuple[float, ...]:
    shares = tuple(map(float, re.split("[,/]", value) if isinstance(value, str) else value))
    require(min(shares) >= 0 and math.isfinite(sum(shares)), shares)
    return shares if any(shares) else ()


def _check_main(value: Any) -> int | str:
    value = _parse_count(value) if isinstance(value, str) else value
    return require(bool(value), value) if isinstance(value, str) else _COUNT.check(value)


def _check_overrides(value: Any) -> tuple[str, ...]:
    rules = NAMES.check(value)
    for rule in rules:
        pattern, _, name = rule.rpartition("=")
        try:
            re.compile(require(bool(pattern and name), pattern))
        except re.error:
            raise ValueError from None
    return tuple(rules)


LAYERS = Kind("a count, auto or all", _check_layers, _parse_count)
SHARES = Kind("a comma-separated list of ratios", _check_shares)
MODE = replace(_MODE, check=lambda value: "tensor" if value == "row" else _MODE.check(value))
MAIN = Kind("a number, a name or a PCI address", _check_main)
FIRST_LAYERS = replace(_COUNT, check=lambda value: max(0, _COUNT.check(value)))
OVERRIDES = Kind("a comma-separated list of REGEX=DEVICE", _check_overrides, repeats=True)


@dataclass(frozen=True)
class DeviceOptions(OptionGroup):
    """Devices"""

    device: tuple[str, ...] = option(
        (), NAMES, "the devices to use, by name (CUDA0) or PCI address; unset is all GPUs, and CPU or none is "
        "the CPU alone", "-dev", env="DEVICE",
    )  # fmt: skip
    n_gpu_layers: int | None = option(
        None, LAYERS, "layers on the GPUs, with the rest on the CPU; unset is as many as fit", "-ngl",
        "--gpu-layers", env="N_GPU_LAYERS",
    )  # fmt: skip
    split_mode: str = option(
        "layer", MODE, "`layer` is pipeline parallelism, `tensor` or `row` is tensor parallelism, and `none` uses "
        "one device", "-sm", env="SPLIT_MODE",
    )  # fmt: skip
    tensor_split: tuple[float, ...] = option(
        (), SHARES, "each device's share; 0 leaves it out, and unset goes by free memory", "-ts", env="TENSOR_SPLIT"
    )
    main_gpu: int | str = option(
        0, MAIN, "the device for `-sm none`; a number is an index into --device", "-mg", env="MAIN_GPU"
    )
    cpu_moe: bool = option(
        False, SWITCH, "keep the MoE experts in host memory, and run them on the CPU", "-cmoe", env="CPU_MOE"
    )
    n_cpu_moe: int | None = option(
        None, FIRST_LAYERS, "as -cmoe, for the first so many layers", "-ncmoe", env="N_CPU_MOE"
    )
    override_tensor: tuple[str, ...] = option(
        (), OVERRIDES, "move each block that holds a matching tensor to that device", "-ot", env="OVERRIDE_TENSOR"
    )
    fit: bool = option(
        True, ON_OFF, "adjust the context and the placement to free memory, where unset", "-fit", env="FIT"
    )
    spec_draft_device: tuple[str, ...] = option(
        (), NAMES, "a drafter's device; unset is that of the model's LM head", "-devd", "--device-draft"
    )
    spec_draft_ngl: int | None = option(
        None, LAYERS, "as -ngl, for a drafter, which moves as a whole", "-ngld", "--gpu-layers-draft",
        "--n-gpu-layers-draft", env="N_GPU_LAYERS_DRAFT",
    )  # fmt: skip
    spec_draft_cpu_moe: bool = option(
        False, SWITCH, "as -cmoe, for a drafter", "-cmoed", "--cpu-moe-draft", env="SPEC_DRAFT_CPU_MOE"
    )
    spec_draft_n_cpu_moe: int | None = option(
        None, FIRST_LAYERS, "as -ncmoe, for a drafter", "-ncmoed", "--spec-draft-ncmoe", "--n-cpu-moe-draft",
        env="SPEC_DRAFT_N_CPU_MOE",
    )  # fmt: skip
    spec_draft_override_tensor: tuple[str, ...] = option(
        (), OVERRIDES, "as -ot, for a drafter", "-otd", "--override-tensor-draft"
    )

    def shares(self, count: int) -> tuple[float, ...]:
        """Returns a share for each of `count` devices, or none if they are unset. One that is not given is 0."""
        shares = (*self.tensor_split, *[0.0] * count)[:count]
        return shares if self.split_mode != "none" and any(shares) else ()


def overrides(rules: tuple[str, ...]) -> list[tuple[re.Pattern[str], str]]:
    """Parses --override-tensor into each rule's pattern, and the name of its device."""
    parts = [rule.rpartition("=") for rule in rules]
    return [(re.compile(pattern), name) for pattern, _, name in parts]


DEFAULT_DEVICES = DeviceOptions()
