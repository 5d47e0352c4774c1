import dataclasses
import queue

import pytest

from jinfer.engine.request import Request, TokenEvent
from jinfer.errors import JinferError
from jinfer.loading import build_engine, plan_for
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from tests.lengths import longer


class Job:
    """A request and its events. `watch` sees the job after each of them, on the engine's thread."""

    def __init__(self, engine, prompt, grammar=None, watch=None, images=(), **sampling):
        self.events = []
        self._end = queue.SimpleQueue()
        self._watch = watch
        self._sequence = queue.SimpleQueue()
        request = Request(tuple(prompt), Sampling(**sampling), grammar=grammar, images=tuple(images))
        self.sequence = engine.submit(request, self._deliver)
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
        return [event.token_id for event in self.events if isinstance(event, TokenEvent)]

    @property
    def essence(self):
        return [dataclasses.replace(event, seconds=0) for event in self.events if isinstance(event, TokenEvent)]


@pytest.fixture(scope="session")
def job():
    return Job


@pytest.fixture(scope="session")
def engine_for(tiny_file):
    """Starts engines, which last as long as the session."""
    engines = []

    def start(model, lag=None, **options):
        """`model` is a path or a tiny model's name. There are no drafts unless they are asked for."""
        path = tiny_file(model, "q8_0") if isinstance(model, str) else model
        settings = ModelOptions(model=str(path), threads=1)
        drafts = DraftOptions(spec_type=()).take(options)
        settings = settings.take({"override_kv": longer(path, options.get("ctx_size") or 0)})
        devices = DeviceOptions().take(options)
        plan = plan_for(settings, EngineOptions(**options), drafts, devices)
        plan = plan if lag is None else dataclasses.replace(plan, lag=lag)
        engines.append(build_engine(plan, settings, EngineOptions(**options)))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
