"""The plan's bytes against JAX's own account of real engines. The weights are holes, and the cache is untouched."""

import collections
import contextlib
import dataclasses
import gc

import jax
import pytest

from jinfer.devices.devices import Machine, find_machine, jax_device
from jinfer.engine.engine import Engine
from jinfer.executor import weights
from jinfer.options.devices import DeviceOptions
from jinfer.options.model import ModelOptions
from jinfer.text.tokenizer import Tokenizer
from jinfer.weights.header import read_header
from tests.planner.plans import GIB, hollow, plan_on

F32 = {"cache_type_k": "f32", "cache_type_v": "f32"}


def live_buffers():
    return {
        (shard.device, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        for shard in array.addressable_shards
    }


def results_of(compiled):
    memory = compiled.memory_analysis()
    return memory.output_size_in_bytes - memory.alias_size_in_bytes


def most_made(mesh):
    programs = [
        each.run for key, each in mesh.programs.items() if getattr(key[0], "func", None) != mesh.backend.reserve
    ]
    return max(results_of(each) + each.memory_analysis().temp_size_in_bytes for each in programs)


def most_left(mesh, runner):
    """By the stages of one step."""
    stages = [stage for stage in runner.stages if stage.mesh is mesh]
    return max(sum(results_of(stage._programs[bucket]) for stage in stages) for bucket in runner.buckets)


def measure(plan):
    """By JAX's device: the engine's buffers, the results of a step in flight, and the most that a program makes."""
    gc.collect()
    before = live_buffers()
    found = collections.Counter()
    model, meshes = weights.load_planned(plan, ModelOptions(threads=1))
    with contextlib.closing(Engine(model, plan, meshes)) as engine:
        for (device, _), size in live_buffers().items() - before.items():
            found[device] += size
        for mesh in meshes.values():
            found.update(dict.fromkeys(mesh.devices, most_made(mesh) + most_left(mesh, engine._core.executor.runner)))
    return found


def roomy(names):
    """Virtual devices, which say that there is memory for anything. CPU0 would share its buffers with the host."""
    machine = find_machine(DeviceOptions(device=names))
    *devices, host = (dataclasses.replace(each, free_bytes=1024 * GIB) for each in (*machine.devices, machine.host))
    return Machine(tuple(devices), host)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (("27B", "Q6"), {}),
        (("0.8B", "Q8_0", 8), {"split_mode": "tensor", "ctx_size": 1 << 20, "spec_type": (), **F32}),
        (
            ("35B-A3B", "Q8_0"),
            {"cpu_moe": True, "n_gpu_layers": 36, "spec_draft_device": "CPU1", "ctx_size": 1 << 19, **F32},
        ),
    ],
    ids=["layer", "tensor", "offload"],
)
def test_the_plan_is_within_3_percent_and_never_below(tmp_path_factory, monkeypatch, tiny_file, model, options):
    monkeypatch.setattr(weights, "Tokenizer", lambda _: Tokenizer(read_header(tiny_file("llama"))))  # to save time
    header = hollow(tmp_path_factory.getbasetemp(), *model)
    plan = plan_on(roomy(("CPU1", "CPU2")), header, cache_ram=0, **options)
    measured = measure(plan)
    shares = {each.name: sum(plan.usage[each].values()) / measured[jax_device(each)] for each in plan.footprints}
    assert len(shares) >= 2 and all(1 <= share <= 1.03 for share in shares.values()), shares
