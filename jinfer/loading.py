"""Finds a model's files, and loads them as a pure function or into an engine."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jinfer.backends.registry import choose_backend
from jinfer.backends.selection import choose_kernels, describe
from jinfer.devices.cuda import allocate_on_demand
from jinfer.devices.devices import DeviceGroup, Machine, find_machine, jax_device
from jinfer.devices.link import check_links
from jinfer.engine.conversations import ConversationStore
from jinfer.engine.engine import DEFAULT_OPTIONS, Engine
from jinfer.engine.resources import Origin
from jinfer.errors import ModelError, RequestError
from jinfer.executor.compilation import cached_compilation
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.weights import load_planned
from jinfer.hub.resolve import resolve, resolve_projector, resolve_sidecar
from jinfer.models.arch.registry import model_spec
from jinfer.models.draft.drafters import choose_drafters, sidecar_kinds
from jinfer.models.loader import DefaultPlacement, WeightLoader
from jinfer.models.model import APPLY_KV_TYPES, Model
from jinfer.models.vision import Projector, read_projector
from jinfer.options.declare import refuse_unknown
from jinfer.options.devices import DEFAULT_DEVICES, DeviceOptions
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from jinfer.planner.fitting import make_plan
from jinfer.planner.plan import NO_DRAFTS, Plan
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.file_watcher import FileWatcher
from jinfer.weights.header import Header, read_header

log = logging.getLogger(__name__)

Load = Callable[[Plan, ModelOptions], tuple[Model, Mapping[DeviceGroup, DeviceMesh]]]


def load(model: str | os.PathLike[str] | None = None, **options: Any) -> Model:
    """Loads a GGUF file, a folder or a hub name as a pure function. The keywords are the model options."""
    refuse_unknown(options, [ModelOptions])
    settings = ModelOptions().take({**options, "model": model})
    allocate_on_demand()
    return load_model(find_header(settings), settings)


def load_model(header: Header, options: ModelOptions) -> Model:
    """Loads a model to JAX's default device."""
    spec = model_spec(header)
    backend = choose_backend(options.threads)
    log.info("%s", describe(header, spec.config, backend))
    backend, fallbacks = choose_kernels(spec.ops(APPLY_KV_TYPES), backend)
    file_watcher = FileWatcher([header])
    loader = WeightLoader(options.effective_load_mode)
    params = loader.finish(loader.load(spec.prepare(loader, options), DefaultPlacement(backend)))
    return Model(spec.config, spec, params, Tokenizer(header), backend, fallbacks, file_watcher=file_watcher)


def find_header(options: ModelOptions) -> Header:
    """Finds the model's file, which it may download, and reads its header with any --override-kv."""
    header = read_header(resolve(options.model, options.hub_name, offline=options.offline))
    return header.with_overrides(dict(options.override_kv))


def find_draft_header(model: ModelOptions, drafts: DraftOptions, header: Header) -> Header | None:
    """Finds what -md or -hfd names, or else the drafter in the model's own repository that --spec-type needs."""
    name = drafts.spec_draft_model
    if name:
        kinds = sidecar_kinds(drafts.spec_type) if name == drafts.spec_draft_hf else []
        return read_header(resolve(name, offline=model.offline, sidecars=kinds))
    kinds = sidecar_kinds(drafts.spec_type or (), header)
    path = resolve_sidecar(model.model, model.hub_name, kinds, offline=model.offline) if kinds else None
    return read_header(path) if path else None


def find_projector(model: ModelOptions, options: EngineOptions, header: Header) -> Projector | None:
    """Finds the vision projector. If one merely comes with the model, and cannot run, the model has no images."""

    def read(path: Path) -> Projector:
        return read_projector(read_header(path), header, options.image_min_tokens, options.image_max_tokens)

    if not options.mmproj_auto:  # as in llama-server, this cancels --mmproj too
        return None
    if options.mmproj:
        return read(Path(options.mmproj).expanduser())
    path = resolve_projector(model.model, model.hub_name, offline=model.offline)
    if path:
        try:
            return read(path)
        except ModelError as error:
            log.warning("the model cannot see images: %s", error)
    return None


def plan_for(
    model_options: ModelOptions,
    options: EngineOptions,
    drafts: DraftOptions,
    devices: DeviceOptions = DEFAULT_DEVICES,
    machine: Machine | None = None,
) -> Plan:
    """Makes the memory plan for a model with its drafters and projector. It reads only their headers."""
    machine = machine or find_machine(devices)
    header = find_header(model_options)
    drafters = choose_drafters(header, find_draft_header(model_options, drafts, header), drafts.spec_type)
    projector = find_projector(model_options, options, header)
    return make_plan(header, machine, options, drafts, drafters, devices, projector)


def start_engine(
    model_options: ModelOptions,
    options: EngineOptions,
    drafts: DraftOptions = NO_DRAFTS,
    devices: DeviceOptions = DEFAULT_DEVICES,
    machine: Machine | None = None,
    load: Load = load_planned,
) -> Engine:
    """Plans, loads and warms up an engine, and logs what the plan has decided."""
    plan = plan_for(model_options, options, drafts, devices, machine)
    if model_options.effective_load_mode != "mmap" and not plan.weights_fit:
        raise RequestError(
            f"the weights do not fit in memory, as the load mode {model_options.effective_load_mode} needs; use mmap"
        )
    if options.ctx_size is None and plan.context < plan.config.context_length:
        log.warning(
            "the context is %d tokens, since the trained %d do not fit", plan.context, plan.config.context_length
        )
    for warning in plan.warnings:
        log.warning(warning)
    drafters = [file.kind for file in plan.drafters]
    if drafts.uses_ngrams:
        drafters.insert(0, "n-grams")
    log.info("drafters: %s", ", ".join(drafters) or "none")
    for device in dict.fromkeys(device for group in plan.groups for device in group if device != plan.machine.host):
        log.info("using %s, with %d MiB free", device, device.free_bytes >> 20)
    check_links(plan.groups)
    engine = build_engine(plan, model_options, options, load)
    if engine.context < plan.request_context:
        log.info(
            "a conversation can have %d tokens, the model's trained length; the KV cache is larger", engine.context
        )
    if options.warmup:
        engine.warm_up()
    return engine


def build_engine(
    plan: Plan, model_options: ModelOptions, options: EngineOptions = DEFAULT_OPTIONS, load: Load = load_planned
) -> Engine:
    """Loads what a plan names, and builds an engine on it."""
    files = filter(None, [plan, *plan.drafters, plan.projector])
    file_watcher = FileWatcher(file.header for file in files)
    origin = Origin(model_options, file_watcher, can_reload=jax.process_count() == 1)
    # This comes first, so that a bad folder is refused before the weights are loaded.
    conversations = ConversationStore(plan, model_options, options, file_watcher)
    with cached_compilation():  # a GPU rearranges the matrices
        model, meshes = load(plan, model_options)
        encoder = _load_encoder(plan, model_options)
    file_watcher.check()
    return Engine(model, plan, meshes, encoder, options, origin, conversations)


def _load_encoder(plan: Plan, options: ModelOptions) -> VisionEncoder | None:
    """Loads the vision encoder, if there is one. Of several hosts, only the first encodes images."""
    if not plan.projector or jax.process_index():
        return None
    log.info("%s: the projector, on %s", plan.projector.header.path.name, plan.projector_device.name)
    device = jax_device(plan.projector_device)
    backend = choose_backend(options.threads, device).with_threads(options.threads_batch)
    return VisionEncoder(
        plan.projector, DeviceMesh([device], backend, backend, skips_padding=False), options.effective_load_mode
    )
