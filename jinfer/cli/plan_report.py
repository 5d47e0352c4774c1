"""Formats a memory plan as JSON or as tables."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jinfer.devices.devices import Device
from jinfer.planner.footprint import DISPLACED, WEIGHTS
from jinfer.planner.plan import MIB, Plan

_BAR = 30  # characters
_COLOURS = "blue", "green", "magenta", "cyan", "yellow", "bright_black", "red", "bright_blue"


def plan_to_json(plan: Plan) -> dict[str, Any]:
    return {
        "device": plan.device.name,
        "free": plan.device.free_bytes,
        "ctx_size": plan.context,
        "snapshots": plan.snapshots,
        "weights_fit": plan.weights_fit,
        "bytes": {WEIGHTS: plan.weight_bytes} | plan.parts,
        "table_bytes": plan.table_bytes,
        "devices": [
            {"name": device.name, "free": device.free_bytes, "bytes": plan.usage[device]} | _contents(plan, device)
            for device in _devices(plan)
        ],
        "warnings": plan.warnings,
    }


def show(plan: Plan) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    devices = _devices(plan)
    if not console.is_terminal:
        console.width = 40 + 20 * len(devices) + _BAR  # so that nothing is cut
    found = dict.fromkeys(name for parts in plan.usage.values() for name in parts)
    colours = dict(zip(sorted(found, key=lambda name: name == DISPLACED), _COLOURS, strict=False))
    print(f"{plan.context:,} tokens for {plan.parallel} sequences, {plan.snapshots} snapshots\n")
    console.print(_bars(plan, devices, colours, console.is_terminal and not console.options.ascii_only), "")
    console.print(_parts(plan, devices, colours), "")
    for device in devices:
        held = "; ".join(_describe(plan, device))
        if held:
            print(f"{device} holds {held}.")
    if plan.table_bytes:
        print(f"The table of n-grams, {_mebibytes(plan.table_bytes)} MiB, stays in the file and is read by rows.")
    for warning in plan.warnings:
        print(f"Note: {warning}.")


def _devices(plan: Plan) -> list[Device]:
    machine = plan.machine
    return [device for device in (*machine.devices, *machine.spare, machine.host) if device in plan.usage]


def _contents(plan: Plan, device: Device) -> dict[str, Any]:
    device_map = plan.device_map
    return {
        "embedding": device in device_map.embedding,
        "mixers": [layer for layer, group in enumerate(device_map.sublayers[::2]) if device in group],
        "feed_forwards": [layer for layer, group in enumerate(device_map.sublayers[1::2]) if device in group],
        "head": device in device_map.head,
        "drafters": [f.kind for f, group in zip(plan.drafters, plan.drafter_groups, strict=True) if device in group],
        "projector": bool(plan.projector) and device == plan.projector_device,
        "shares_with": [each.name for group in plan.groups if device in group for each in group if each != device],
    }


def _describe(plan: Plan, device: Device) -> Iterator[str]:
    held = _contents(plan, device)
    mixers = set(held["mixers"])
    feed_forwards = set(held["feed_forwards"])
    kind = "experts" if plan.config.experts else "feed-forward blocks"
    runs = {
        "layers": mixers & feed_forwards,
        "the mixers of layers": mixers - feed_forwards,
        f"the {kind} of layers": feed_forwards - mixers,
    }
    if held["embedding"]:
        yield "the embedding"
    for what, layers in runs.items():
        if layers:
            yield f"{what} {_ranges(layers)}"
    if held["head"]:
        yield "the head"
    for drafter in held["drafters"]:
        yield f"the {drafter} drafter"
    if held["shares_with"]:
        yield f"tensor parallel with {', '.join(held['shares_with'])}"
    if held["projector"]:
        yield "the projector"


def _ranges(numbers: Iterable[int]) -> str:
    """Writes numbers as ranges, such as "0-3, 7"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _bars(plan: Plan, devices: list[Device], colours: dict[str, str], solid: bool) -> Table:
    table = Table.grid(padding=(0, 2))
    full, empty = "█░" if solid else "#."
    for justify in ("left", "left", "right"):
        table.add_column(justify=justify, no_wrap=True)
    for device in devices:
        sizes = [plan.usage[device].get(name, 0) for name in colours]
        scale = max(device.free_bytes, sum(sizes), 1)
        bar = Text()
        for colour, end in zip(colours.values(), itertools.accumulate(sizes), strict=True):
            bar.append(full * (round(_BAR * end / scale) - len(bar)), colour)
        bar.append(empty * (_BAR - len(bar)), "dim")
        table.add_row(device.name, bar, f"{_mebibytes(sum(sizes))} MiB, with {_mebibytes(device.free_bytes)} free")
    return table


def _parts(plan: Plan, devices: list[Device], colours: dict[str, str]) -> Table:
    table = Table("MiB", box=None, pad_edge=False)
    for device in devices:
        table.add_column(device.name, justify="right")
    for name, colour in colours.items():
        table.add_row(Text(name, colour), *(_mebibytes(plan.usage[device].get(name, 0)) for device in devices))
    table.add_row("total", *(_mebibytes(sum(plan.usage[device].values())) for device in devices), style="bold")
    return table


def _mebibytes(size: int) -> str:
    return f"{size / MIB:,.0f}"
