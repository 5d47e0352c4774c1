"""Engines that a test may stop. They share their meshes, so only the first one compiles."""

import dataclasses
import functools

from jinfer.devices.devices import find_machine
from jinfer.executor.weights import load_planned, open_mesh
from jinfer.loading import build_engine, plan_for
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from tests.lengths import longer


class Restarts:
    """Virtual device n is given the PCI address 0000:0n:00.0."""

    def __init__(self, path, **options):
        self.path = path
        self._settings = ModelOptions(model=str(path), threads=1).take({"override_kv": longer(path, 1 << 16)})
        devices = DeviceOptions().take(options)
        sizes = EngineOptions(ctx_size=1 << 16, parallel=2, ubatch_size=32)
        machine = find_machine(devices)
        gpus = (dataclasses.replace(each, address=f"0000:0{each.name[-1]}:00.0") for each in machine.devices)
        machine = dataclasses.replace(machine, devices=tuple(gpus))
        self.plan = plan_for(self._settings, sizes, DraftOptions(spec_type=()), devices, machine)
        self._opened = {}
        self._engines = []

    def start(self, lag=0, **options):
        load = functools.partial(load_planned, open_mesh=self._open)
        plan = dataclasses.replace(self.plan, lag=lag)
        self._engines.append(build_engine(plan, self._settings, EngineOptions(**options), load))
        return self._engines[-1]

    def close(self):
        while self._engines:
            self._engines.pop().close()

    def _open(self, group, *arguments):
        if group not in self._opened:
            self._opened[group] = open_mesh(group, *arguments)
        return self._opened[group]


class FakeStore:
    """Takes the place of the conversation store. It notes its calls, and whether anything was running at them."""

    def __init__(self, engine):
        self.calls = []
        self._core = engine._core
        engine._resources._conversations = self

    def attach(self, core):
        self.calls.append("attach")
        self._core = core

    def detach(self):
        self.calls.append("detach" if self._core.is_idle else "detach while running")
        self._core = None
