"""From a name and keywords to a model, or to an engine."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from jinfer.engine.compilation import cached_compilation
from jinfer.engine.engine import Engine
from jinfer.errors import RequestError
from jinfer.hub.resolve import resolve
from jinfer.models.drafters import choose_drafters
from jinfer.models.model import Model, load_model
from jinfer.options.declare import refuse_unknown
from jinfer.options.devices import NO_CHOICE, DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.options.sampling import Sampling
from jinfer.placement.cuda import allocate_on_demand
from jinfer.placement.devices import Machine, find_machine
from jinfer.placement.fitting import make_plan
from jinfer.placement.layout import Group
from jinfer.placement.link import prove_links
from jinfer.placement.loading import load_planned
from jinfer.placement.plan import NO_DRAFTS, Plan
from jinfer.placement.site import Site
from jinfer.weights.header import Header, read_header

log = logging.getLogger(__name__)

_SUGGESTED = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repeat_last_n": "penalty_last_n",
    "repeat_penalty": "penalty_repeat",
    "samplers": "sequence",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
}


def load(model: str | os.PathLike[str] | None = None, **options: Any) -> Model:
    """Loads a GGUF file, a folder or a hub name as a pure function. The keywords are the model options."""
    refuse_unknown(options, [ModelOptions])
    settings = ModelOptions().take({**options, "model": model})
    allocate_on_demand()
    return load_model(find_header(settings), settings)


def find_header(options: ModelOptions) -> Header:
    return read_header(resolve(options.model, options.hf_repo, offline=options.offline))


def plan_for(
    model_options: ModelOptions,
    options: EngineOptions,
    drafts: DraftOptions,
    devices: DeviceOptions = NO_CHOICE,
    machine: Machine | None = None,
) -> Plan:
    machine = machine or find_machine(devices)
    header, name = find_header(model_options), drafts.spec_draft_model
    draft = read_header(resolve(name, offline=model_options.offline)) if name else None
    return make_plan(header, machine, options, drafts, choose_drafters(header, draft, drafts.spec_type), devices)


def start_engine(
    model_options: ModelOptions,
    options: EngineOptions,
    drafts: DraftOptions = NO_DRAFTS,
    devices: DeviceOptions = NO_CHOICE,
    machine: Machine | None = None,
    load: Callable[[Plan, ModelOptions], tuple[Model, Mapping[Group, Site]]] = load_planned,
) -> Engine:
    plan = plan_for(model_options, options, drafts, devices, machine)
    if model_options.loading != "mmap" and not plan.weights_fit:
        raise RequestError(
            f"the weights do not fit in memory, as the load mode {model_options.loading} needs; use mmap"
        )
    if options.ctx_size is None and plan.context < plan.config.context_length:
        log.warning(
            "the context is %d tokens, since the trained %d do not fit", plan.context, plan.config.context_length
        )
    for warning in plan.warnings:
        log.warning(warning)
    log.info("drafters: %s", ", ".join(["n-grams"] * drafts.looks_up + [file.kind for file in plan.drafters]) or "none")
    for device in dict.fromkeys(device for group in plan.groups for device in group if device != plan.machine.host):
        log.info("using %s, with %d MiB free", device, device.free_bytes >> 20)
    prove_links(plan.groups)
    with cached_compilation():  # a GPU rearranges the matrices
        model, sites = load(plan, model_options)
    engine = Engine(model, plan, sites)
    if options.warmup:
        engine.warm_up()
    return engine


def suggested_sampling(header: Header) -> Sampling:
    """The built-in defaults, under those that the file suggests. Its Mirostat is refused later, unless overridden."""
    try:
        return Sampling(mirostat=header.metadata.get("general.sampling.mirostat", 0)).take(
            {name: header.metadata.get(f"general.sampling.{key}") for name, key in _SUGGESTED.items()}
        )
    except RequestError as error:
        raise header.error(f"in its sampling defaults, {error}") from None
