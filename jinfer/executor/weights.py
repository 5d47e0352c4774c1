"""Carries out a plan: opens a mesh for each group of devices, and loads each sublayer's weights to its mesh."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jinfer.backends.registry import choose_backend
from jinfer.backends.selection import choose_kernels, describe
from jinfer.devices.devices import DeviceGroup, jax_device
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.placement import MeshPlacement
from jinfer.models.decoder import Params
from jinfer.models.draft.head import DraftHead
from jinfer.models.loader import WeightLoader
from jinfer.models.model import Model
from jinfer.ops.op_spec import OpSpec
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from jinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Opened(NamedTuple):
    mesh: DeviceMesh
    fallbacks: list[str]  # the ops that run through the reference there


def open_mesh(group: DeviceGroup, ops: Sequence[OpSpec], plan: Plan, options: ModelOptions) -> Opened:
    """Opens a group's mesh, with kernels for these ops. Its devices run one program, so the first stands for all."""
    devices = [jax_device(device) for device in group]
    first = next((device for device in devices if device.process_index == jax.process_index()), devices[0])
    backend = choose_backend(options.threads, first)
    log.info("%s, on %s", describe(plan.header, plan.config, backend), "+".join(device.name for device in group))
    backend, fallbacks = choose_kernels(ops, backend, first)
    mesh = DeviceMesh(devices, backend, backend.with_threads(options.threads_batch), skips_padding=not fallbacks)
    return Opened(mesh, fallbacks)


def load_planned(
    plan: Plan,
    options: ModelOptions,
    open_mesh: Callable[[DeviceGroup, Sequence[OpSpec], Plan, ModelOptions], Opened] = open_mesh,
) -> tuple[Model, dict[DeviceGroup, DeviceMesh]]:
    """Opens the plan's meshes, and loads the model and its drafters to them."""
    meshes = {}
    fallbacks = []
    for group in plan.groups:
        opened = open_mesh(group, _ops_on(group, plan), plan, options)
        meshes[group] = opened.mesh
        fallbacks += opened.fallbacks
    params, drafters = load_weights(plan, options, meshes)
    model = Model(
        config=plan.config,
        spec=plan.spec,
        params=params,
        tokenizer=Tokenizer(plan.header),
        backend=meshes[plan.device_map.head].backend,
        fallbacks=list(dict.fromkeys(fallbacks)),
        drafters=drafters,
    )
    return model, meshes


def load_weights(
    plan: Plan, options: ModelOptions, meshes: Mapping[DeviceGroup, DeviceMesh]
) -> tuple[Params, tuple[Params | DraftHead, ...]]:
    """Loads the weights of the model and of its drafters. The model's RoPE tables stay on the host, for any stage."""
    loader = WeightLoader(options.effective_load_mode)
    placements = {group: MeshPlacement(mesh) for group, mesh in meshes.items()}
    device_map = plan.device_map
    params = plan.spec.prepare(loader, options)
    embedding = loader.load(params.embedding, placements[device_map.embedding])
    layers = []
    for index, layer in enumerate(params.layers):
        mixer = loader.load(layer.mixer, placements[device_map.group_of(2 * index)])
        feed_forward = loader.load(layer.feed_forward, placements[device_map.group_of(2 * index + 1)])
        layers.append(layer.replace(mixer=mixer, feed_forward=feed_forward))
    head = loader.load(params.head, placements[device_map.head])
    params = params.replace(embedding=embedding, layers=tuple(layers), head=head)

    drafters = []
    for file, sizes, group in zip(plan.drafters, plan.drafter_sizes, plan.drafter_groups, strict=True):
        replicated = set(file.tensors) if sizes.shards(len(group)) == 1 else set()
        drafters.append(loader.load(file.spec.prepare(loader, options), placements[group], replicated))
    return loader.finish((params, tuple(drafters)))


def _ops_on(group: DeviceGroup, plan: Plan) -> list[OpSpec]:
    """Lists the ops that each device of a group runs."""
    sublayers = plan.device_map.sublayers_by_group.get(group, [])
    ops = plan.spec.sublayer_ops(sublayers, plan.kv_types, len(group))
    for file, sizes, home in zip(plan.drafters, plan.drafter_sizes, plan.drafter_groups, strict=True):
        if home == group:
            ops += file.spec.ops(plan.kv_types, sizes.shards(len(group)))
    return list(dict.fromkeys(ops))
