import dataclasses
import queue

import pytest

from jinfer.engine.engine import Engine
from jinfer.engine.loading import find_header
from jinfer.engine.request import Progress, Request
from jinfer.errors import JinferError
from jinfer.models.model import load_model
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.placement.devices import default_device
from jinfer.placement.plan import make_plan


class Job:
    """A request and its events. `watch` sees the job after each of them, on the engine's thread."""

    def __init__(self, engine, prompt, guide=None, watch=None, **sampling):
        self.events, self._end, self._watch, self._sequence = [], queue.SimpleQueue(), watch, queue.SimpleQueue()
        self.sequence = engine.submit(Request(tuple(prompt), Sampling(**sampling), guide=guide), self._deliver)
        self._sequence.put(self.sequence)

    def _deliver(self, event):
        self.events.append(event)
        if self._watch:
            self._watch(self)
        if isinstance(event, JinferError) or getattr(event, "finish_reason", None):
            self._end.put(event)

    def hang_up(self):
        self._sequence.get().cancelled = True
        self._end.put(None)

    def wait(self):
        self.last = self._end.get(timeout=60)
        return self

    @property
    def tokens(self):
        return [event.token_id for event in self.events if isinstance(event, Progress)]

    @property
    def essence(self):
        return [dataclasses.replace(event, seconds=0) for event in self.events if isinstance(event, Progress)]


@pytest.fixture(scope="session")
def job():
    return Job


@pytest.fixture(scope="session")
def engine_for(tiny_file):
    """Starts engines, which last as long as the session."""
    engines = []

    def start(name, lag=0, **options):
        settings = ModelOptions(model=str(tiny_file(name, "q8_0")), threads=1)
        plan = make_plan(header := find_header(settings), default_device(), EngineOptions(**options))
        engines.append(Engine(load_model(header, settings), dataclasses.replace(plan, lag=lag)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
