"""Carries out a plan: each weight goes to the mesh of its block."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jinfer.backends.selection import Part, choose_kernels, describe
from jinfer.devices.devices import DeviceGroup, jax_device
from jinfer.executor.mesh import DeviceMesh
from jinfer.executor.placement import MeshPlacement
from jinfer.models.arch.registry import ARCHITECTURES
from jinfer.models.config import head_name, trunk_tensors
from jinfer.models.decoder import Params
from jinfer.models.draft.drafters import DraftFile
from jinfer.models.draft.head import DraftHead
from jinfer.models.model import Model
from jinfer.ops.backend import choose_backend
from jinfer.options.model import ModelOptions
from jinfer.planner.plan import Plan
from jinfer.planner.sharding import local_config, parts_of
from jinfer.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Opened(NamedTuple):
    mesh: DeviceMesh
    fallbacks: list[str]  # the operations that run through the reference there


def open_mesh(group: DeviceGroup, parts: Sequence[Part], plan: Plan, options: ModelOptions) -> Opened:
    """With the kernels for what each of its devices holds. They run one program, so the first stands for all."""
    devices, names = list(map(jax_device, group)), "+".join(device.name for device in group)
    first = next((device for device in devices if device.process_index == jax.process_index()), devices[0])
    backend = choose_backend(options.threads, first)
    log.info("%s, on %s", describe(plan.header, plan.config, backend), names)
    backend, fallbacks = choose_kernels(parts, plan.kv_types, backend, first)
    mesh = DeviceMesh(devices, backend, backend.with_threads(options.threads_batch), skips_padding=not fallbacks)
    return Opened(mesh, fallbacks)


def load_planned(
    plan: Plan,
    options: ModelOptions,
    open_mesh: Callable[[DeviceGroup, Sequence[Part], Plan, ModelOptions], Opened] = open_mesh,
) -> tuple[Model, dict[DeviceGroup, DeviceMesh]]:
    opened = {group: open_mesh(group, _held_by(group, plan), plan, options) for group in plan.groups}
    meshes = {group: each.mesh for group, each in opened.items()}
    params, drafters = load_weights(plan, options, meshes)
    model = Model(
        config=plan.config,
        params=params,
        tokenizer=Tokenizer(plan.header),
        header=plan.header,
        backend=meshes[plan.device_map.head].backend,
        fallbacks=list(dict.fromkeys(name for each in opened.values() for name in each.fallbacks)),
        drafters=drafters,
    )
    return model, meshes


def load_weights(
    plan: Plan, options: ModelOptions, meshes: Mapping[DeviceGroup, DeviceMesh]
) -> tuple[Params, tuple[Params | DraftHead, ...]]:
    """The model's and its drafters'. Every leaf lies on its mesh, but for RoPE's tables, which stay on the host."""
    params, source = _load_trunk(plan, options, meshes)

    def load_drafter(file: DraftFile, mesh: DeviceMesh) -> Params | DraftHead:
        cuts = parts_of(file.config, file.tensors, len(mesh.devices)) > 1
        own = MeshPlacement(file.header, file.config, options.loading, dict.fromkeys(file.tensors, mesh), cuts)
        own.finish(weights := source.bring(file.load(own, params, options), mesh))
        return weights

    return params, tuple(map(load_drafter, plan.drafters, map(meshes.__getitem__, plan.drafter_groups)))


def _load_trunk(
    plan: Plan, options: ModelOptions, meshes: Mapping[DeviceGroup, DeviceMesh]
) -> tuple[Params, MeshPlacement]:
    homes = {
        tensor: meshes[plan.device_map.group_of(tensor.name)] for tensor in trunk_tensors(plan.header, plan.config)
    }
    source = MeshPlacement(plan.header, plan.config, options.loading, homes)
    params = ARCHITECTURES[plan.config.architecture].load_params(source, options)
    source.finish(params := params.replace(head=source.bring(params.head, meshes[plan.device_map.head])))
    return params, source


def _held_by(group: DeviceGroup, plan: Plan) -> list[Part]:
    """The tensors on a group, with the sizes of one of its devices."""
    header, layout, count, parts = plan.header, plan.device_map, len(group), list[Part]()
    tensors = [
        tensor
        for tensor in trunk_tensors(header, plan.config)
        if group == layout.group_of(tensor.name) or (group, tensor.name) == (layout.head, head_name(header))
    ]
    for file in (file for file, home in zip(plan.drafters, plan.drafter_groups, strict=True) if home == group):
        config = local_config(file.config, parts_of(file.config, file.tensors, count))
        parts.append((config, [*file.tensors, *file.borrowed(header)]))
    return [(local_config(plan.config, count), tensors), *parts] if tensors else parts
