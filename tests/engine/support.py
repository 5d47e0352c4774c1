"""Prompts, spies and checks that the engine's tests share."""

import contextlib
import random

import jax
import numpy as np

from jinfer.errors import RequestError
from jinfer.frontend.scoring import logit_rows
from jinfer.multimodal.tiles import Grid, ImageTile, PlacedTile

GREEDY = {"temperature": 0, "logprobs": 2}
SAMPLED = {"temperature": 0.7, "seed": 3, "logprobs": 2}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def laid_out(parts, pad):
    """Turns tokens and tiles into a prompt and its images."""
    prompt = []
    images = []
    for part in parts:
        if isinstance(part, ImageTile):
            images.append(PlacedTile(len(prompt), part))
            prompt += [pad] * part.grid.tokens
        else:
            prompt.append(part)
    return prompt, images


def tile(seed, rows, columns):
    pixels = np.random.default_rng(seed).integers(256, size=(32 * rows, 32 * columns, 3), dtype=np.uint8)
    return ImageTile(f"{seed} {rows} {columns}".encode(), Grid(rows, columns), pixels)


class Parity:
    """A grammar whose mask depends on the tokens before: after two odd ones, it allows only even ones."""

    def __init__(self, fails_at=None):
        self.tokens = []
        self.fails_at = fails_at

    def allowed(self, drafts):
        masks = []
        for depth in range(1 + len(drafts)):
            last = [*self.tokens, *drafts[:depth]][-2:]
            masks.append(np.full(9, 0x55555555, np.int32) if sum(token % 2 for token in last) == 2 else None)
            if depth < len(drafts) and masks[-1] is not None and drafts[depth] % 2:
                break
        return masks

    def accept(self, token):
        self.tokens.append(token)
        if len(self.tokens) == self.fails_at:
            raise RequestError("no way")


def outcome(job):
    return [(event.token_id, event.logprob, event.finish_reason) for event in job.essence]


def logits_of(engine, tokens):
    return np.concatenate(list(logit_rows(engine, tuple(tokens))))


def assert_all_came_back(engine, job):
    job(engine, [0], max_tokens=1).wait()  # cancellations take effect in the next step
    scheduler = engine._core.scheduler
    plan = engine.plan
    assert (scheduler.cache.pages.available, len(scheduler.free_slots)) == (plan.pages, plan.parallel)
    assert not plan.snapshots or scheduler.cache.snapshots.available == plan.snapshots
    assert engine._input_queue.open_sequences() == []


def hang_up_after(events):
    """Returns a job's `watch` that cancels it after so many events, or never for 0."""

    def watch(job):
        if len(job.events) == events:
            job.hang_up()

    return watch


def record_calls(monkeypatch, *methods):
    """Returns a list to which each call of these methods, given as (class, name), adds the name."""
    calls = []

    def spy_on(owner, name):
        method = getattr(owner, name)

        def spy(*arguments):
            calls.append(name)
            return method(*arguments)

        monkeypatch.setattr(owner, name, spy)

    for owner, name in methods:
        spy_on(owner, name)
    return calls


@contextlib.contextmanager
def compilations():
    """Gives a list of JAX's events for tracing, lowering and compiling, also from the cache on disk."""
    events = []

    def listen(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
