"""`jinfer plan` shows a model's memory plan without loading it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from jinfer.cli import devices
from jinfer.cli.flags import Parser
from jinfer.options.declare import NAMES, SWITCH, Kind, OptionGroup, option, require
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions

MAX_GPUS = 16
_UNITS = {"gib": 1 << 30, "gb": 1 << 30, "mib": 1 << 20, "mb": 1 << 20}  # a GPU sold with 24 GB has 24 GiB
_GPUS = re.compile(r"(?:([1-9]\d?) ?[x*] ?)?(\d{1,7}(?:\.\d{1,9})?) ?(gib|gb|mib|mb)")


def _check_gpus(value: Any) -> tuple[int, ...]:
    sizes: list[int] = []
    for text in NAMES.check(value):
        match = _GPUS.fullmatch(text.lower())
        count, size, unit = require(match is not None, match).groups(default="1")
        sizes += [int(float(size) * _UNITS[unit])] * int(count)
    return tuple(require(len(sizes) <= MAX_GPUS and min(sizes) > 0, sizes))


GPUS = Kind(f"the sizes of up to {MAX_GPUS} GPUs, such as 2x24GiB or 24GiB,12288MiB", _check_gpus)


@dataclass(frozen=True)
class Output(OptionGroup):
    """Output"""

    json: bool = option(False, SWITCH, "print the plan as JSON, in bytes")
    assume_devices: tuple[int, ...] = option(
        (), GPUS, "plan for NVIDIA GPUs that are not there, such as 2x24GiB or 24GiB,12GiB"
    )


GROUPS = Output, ModelOptions, EngineOptions, DraftOptions, *devices.GROUPS


def run(arguments: list[str]) -> None:
    description = "Shows where a model would lie and how much memory it would take, without loading it."
    keywords = Parser("plan", description, GROUPS).keywords(arguments)
    output = Output().take(keywords)
    device_options = DeviceOptions().take(keywords)
    options = ModelOptions().take(keywords), EngineOptions().take(keywords), DraftOptions().take(keywords)
    if devices.Listing().take(keywords).print_if_asked():
        return

    from jinfer.cli.plan_report import plan_to_json, show
    from jinfer.devices.assumed import CONTEXT_BYTES, assumed_machine
    from jinfer.loading import plan_for

    machine = assumed_machine(output.assume_devices, device_options) if output.assume_devices else None
    plan = plan_for(*options, device_options, machine)
    if output.json:
        print(json.dumps(plan_to_json(plan)))
        return
    show(plan)
    if output.assume_devices:
        print(f"The GPUs are assumed, each with all but {CONTEXT_BYTES >> 20} MiB free, which is for CUDA's context.")
