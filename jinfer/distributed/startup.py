"""Builds this host's part of the engine, once the hosts are connected."""

import dataclasses
import functools
from typing import NoReturn

from jinfer.distributed.consistency import package_versions, require_same, shared_options
from jinfer.distributed.machine import check_device_names, gather_machine
from jinfer.distributed.mesh_setup import open_multi_host_mesh
from jinfer.distributed.replicator import CallReplicator
from jinfer.distributed.runtime import start_runtime
from jinfer.distributed.transport import Transport
from jinfer.engine.engine import Engine
from jinfer.engine.loop import SLEEPLESS
from jinfer.errors import RequestError
from jinfer.executor.weights import load_planned
from jinfer.loading import find_draft_header, find_header, find_projector, start_engine
from jinfer.settings import Options
from jinfer.weights.fingerprint import whole_fingerprint


def lead(transport: Transport, options: Options) -> Engine:
    """Returns host 0's engine, whose device calls the followers repeat."""
    engine, replicator = _build(transport, options)
    replicator.lead()
    if options.engine.warmup:
        engine.warm_up()
    return engine


def follow(transport: Transport, options: Options) -> NoReturn:
    """Runs a follower. It builds an engine only to register the same programs and arrays as host 0."""
    engine, replicator = _build(transport, options)
    replicator.follow(engine.check_files)


def _build(transport: Transport, given: Options) -> tuple[Engine, CallReplicator]:
    model, options, drafts, devices = given
    if options.sleep_idle_seconds >= 0:
        raise RequestError(f"{SLEEPLESS}; leave out --sleep-idle-seconds")
    require_same(transport, package_versions())
    require_same(transport, shared_options(model, options, drafts, devices))
    check_device_names(devices, transport.count)
    header = find_header(model)
    projector = find_projector(model, options, header)
    files = {
        "model": header,
        "drafter": find_draft_header(model, drafts, header),
        "projector": projector.header if projector else None,
    }
    for kind, file in files.items():
        require_same(transport, {f"the {kind}'s fingerprint": whole_fingerprint(file) if file else "none"})

    start_runtime(transport)
    machine, jax_devices = gather_machine(transport, devices)
    replicator = CallReplicator(transport)
    open_mesh = functools.partial(open_multi_host_mesh, replicator, jax_devices)
    load = functools.partial(load_planned, open_mesh=open_mesh)
    engine = start_engine(model, dataclasses.replace(options, warmup=False), drafts, devices, machine, load)
    return engine, replicator
