"""From a link to this host's part of the engine."""

import dataclasses
import functools
from typing import NoReturn

import jax

from jinfer.engine.engine import Engine
from jinfer.engine.life import SLEEPLESS
from jinfer.engine.loading import find_header, find_projector, start_engine
from jinfer.errors import RequestError
from jinfer.hosts.agreement import agree, settings, versions
from jinfer.hosts.link import Link
from jinfer.hosts.machine import check_names, join_machines
from jinfer.hosts.mirror import Mirror
from jinfer.hosts.opening import open_shared
from jinfer.hosts.runtime import start_runtime
from jinfer.options.devices import DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.placement.loading import load_planned
from jinfer.weights.fingerprint import fingerprint

Options = tuple[ModelOptions, EngineOptions, DraftOptions, DeviceOptions]


def lead(link: Link, options: Options) -> Engine:
    engine, mirror = _build(link, *options)
    mirror.lead()
    if options[1].warmup:
        engine.warm_up()
    return engine


def follow(link: Link, options: Options) -> NoReturn:
    """Its engine is built only for the programs and arrays that this leaves with the mirror."""
    _build(link, *options)[1].follow()


def _build(
    link: Link, model: ModelOptions, options: EngineOptions, drafts: DraftOptions, devices: DeviceOptions
) -> tuple[Engine, Mirror]:
    if options.sleep_idle_seconds >= 0:
        raise RequestError(f"{SLEEPLESS}; leave out --sleep-idle-seconds")
    agree(link, versions())
    agree(link, settings(model, options, drafts, devices))
    check_names(devices, link.count)
    header, name = find_header(model), drafts.spec_draft_model
    projector = find_projector(model, options, header)
    files = {
        "model": header,
        "drafter": find_header(ModelOptions(model=name, offline=model.offline)) if name else None,
        "projector": projector.header if projector else None,
    }
    agree(link, {f"the {kind}'s fingerprint": fingerprint(file) if file else "none" for kind, file in files.items()})

    start_runtime(link)
    machine, places = join_machines(link, devices)
    found = {device: next(d for d in jax.devices(kind) if d.id == id) for device, (kind, id) in places.items()}
    mirror = Mirror(link)
    load = functools.partial(load_planned, open_site=functools.partial(open_shared, mirror, found))
    return start_engine(model, dataclasses.replace(options, warmup=False), drafts, devices, machine, load), mirror
