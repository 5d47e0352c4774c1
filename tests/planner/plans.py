"""Plans for machines that are not there."""

import functools

from benchmarks import synthetic
from jinfer.backends.registry import assumed_backend
from jinfer.devices.devices import Device, Machine
from jinfer.models.draft.drafters import choose_drafters
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.planner.fitting import make_plan
from jinfer.weights.header import read_header

GIB = 1 << 30


def gpus(*sizes, ram=64):
    """With so many GiB free."""
    host = Device("CPU", True, int(ram * GIB))
    found = [Device(f"CUDA{i}", False, int(size * GIB), assumed_backend()) for i, size in enumerate(sizes)]
    return Machine(tuple(found), host)


def plan_on(machine, header, draft=None, projector=None, **keywords):
    options, drafts, devices = (group().take(keywords) for group in (EngineOptions, DraftOptions, DeviceOptions))
    assert not keywords
    drafters = choose_drafters(header, draft, drafts.spec_type)
    return make_plan(header, machine, options, drafts, drafters, devices, projector)


def symbols(groups):
    """A character for each group: h is the host, a digit that GPU, and T a tensor-parallel group."""
    return "".join("T" if group[1:] else "h" if group[0].name == "CPU" else group[0].name[-1] for group in groups)


def describe_map(plan):
    """The embedding, each layer, and the head."""
    device_map = plan.device_map
    layers = (symbols(device_map.sublayers[i : i + 2]) for i in range(0, len(device_map.sublayers), 2))
    return " ".join([symbols([device_map.embedding]), *layers, symbols([device_map.head])])


@functools.cache
def hollow(folder, shape, mix, layers=None):
    """The header of a real model's shapes, with an MTP block."""
    path = folder / f"{shape}-{mix}-{layers}.gguf"
    synthetic.write_hollow(path, shape, mix, True, layers)
    return read_header(path)
