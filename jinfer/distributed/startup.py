"""From a link to this host's part of the engine."""

import dataclasses
import functools
from typing import NoReturn

import jax

from jinfer.devices.devices import jax_device
from jinfer.distributed.consistency import agree, settings, versions
from jinfer.distributed.machine import check_names, join_machines
from jinfer.distributed.mesh_setup import open_shared
from jinfer.distributed.replicator import CallReplicator
from jinfer.distributed.runtime import start_runtime
from jinfer.distributed.transport import Transport
from jinfer.engine.engine import Engine
from jinfer.engine.loop import SLEEPLESS
from jinfer.errors import RequestError
from jinfer.executor.weights import load_planned
from jinfer.loading import find_draft_header, find_header, find_projector, start_engine
from jinfer.settings import Options
from jinfer.weights.fingerprint import fingerprint


def lead(link: Transport, options: Options) -> Engine:
    engine, mirror = _build(link, options)
    mirror.lead()
    if options.engine.warmup:
        engine.warm_up()
    return engine


def follow(link: Transport, options: Options) -> NoReturn:
    """Its engine is built only for the programs and arrays that this leaves with the mirror."""
    engine, mirror = _build(link, options)
    mirror.follow(engine.check_files)


def _build(link: Transport, given: Options) -> tuple[Engine, CallReplicator]:
    model, options, drafts, devices = given
    if options.sleep_idle_seconds >= 0:
        raise RequestError(f"{SLEEPLESS}; leave out --sleep-idle-seconds")
    agree(link, versions())
    agree(link, settings(model, options, drafts, devices))
    check_names(devices, link.count)
    header = find_header(model)
    projector = find_projector(model, options, header)
    files = {
        "model": header,
        "drafter": find_draft_header(model, drafts, header),
        "projector": projector.header if projector else None,
    }
    agree(link, {f"the {kind}'s fingerprint": fingerprint(file) if file else "none" for kind, file in files.items()})

    start_runtime(link)
    machine, places = join_machines(link, devices)
    found = {device: next(d for d in jax.devices(kind) if d.id == id) for device, (kind, id) in places.items()}
    found |= {device: jax_device(device) for device in found if device.process == link.index and not device.is_host}
    mirror = CallReplicator(link)
    load = functools.partial(load_planned, open_mesh=functools.partial(open_shared, mirror, found))
    return start_engine(model, dataclasses.replace(options, warmup=False), drafts, devices, machine, load), mirror
