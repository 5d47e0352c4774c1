import dataclasses
import json
import re

import jax
import pytest

import jinfer
from jinfer.cli import plan as plan_command
from jinfer.devices.devices import Device, Machine, free_bytes_in_cgroups
from jinfer.options.devices import DeviceOptions
from jinfer.options.engine import EngineOptions
from jinfer.planner.fitting import make_plan
from jinfer.planner.plan import MIB
from tests.planner.plans import hollow
from tests.tiny_vision import QWEN

GIB = 1024 * MIB


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    return hollow(tmp_path_factory.getbasetemp(), "27B", "Q4")


def plan_for(header, free, host=True, **options):
    """The weights count as 16 GiB of what is `free`."""
    weights = sum(tensor.nbytes for name, tensor in header.tensors.items() if not name.startswith("blk.64."))
    device = Device("X", host, int((free - 16) * GIB) + weights)
    machine = Machine((), device) if host else Machine((device,), Device("CPU", True, 64 * GIB))
    devices = DeviceOptions(n_gpu_layers=None if host else 99)
    return make_plan(header, machine, EngineOptions().take(options), devices=devices)


def total(plan):
    return 16 * GIB + sum(plan.parts.values())


@pytest.mark.parametrize(("type", "bytes_a_token"), [("f32", 131072), ("f16", 65536), ("q8_0", 34816), ("q4_0", 18432)])
def test_the_published_sizes(header, type, bytes_a_token):
    plan = plan_for(header, 80, cache_type_k=type, cache_type_v=type)
    assert plan.context == 262144 and plan.parts["keys and values"] == 262144 * bytes_a_token
    assert plan.state_bytes == 144 * MIB + 48 * 3 * 10240 * 4
    assert plan.snapshots == 13 and plan.cache_ram_bytes == 8 * GIB


@pytest.mark.parametrize("host", [True, False])
def test_an_unset_context_shrinks_to_just_fit(header, host):
    plan = plan_for(header, 24, host)
    assert 4096 < plan.context < 262144 and plan.weights_fit
    assert total(plan) <= 23 * GIB < total(dataclasses.replace(plan, context=plan.context + 32))


@pytest.mark.parametrize("context", [0, 200_000])
def test_a_set_context_is_refused_with_the_true_shortfall(header, context):
    with pytest.raises(jinfer.RequestError, match=f"context of {context or 262144:,} tokens does not fit") as refusal:
        plan_for(header, 24, ctx_size=context)
    lacking = int(re.search(r"([\d,]+) MiB are lacking", str(refusal.value))[1].replace(",", ""))
    assert plan_for(header, 24 + lacking / 1024, ctx_size=context).context == (context or 262144)
    with pytest.raises(jinfer.RequestError, match="1 MiB are lacking"):
        plan_for(header, 24 + (lacking - 1) / 1024, ctx_size=context)


def test_only_the_host_runs_weights_that_do_not_fit(header):
    plan = plan_for(header, 8)
    assert "read from the file" in plan.warnings[0] and sum(plan.parts.values()) <= 4 * GIB
    with pytest.raises(jinfer.RequestError, match="--fit-target"):
        plan_for(header, 8, fit_target=8000)
    with pytest.raises(jinfer.RequestError, match="does not fit"):
        plan_for(header, 8, host=False)


def test_set_budgets_are_kept_or_refused(header):
    plan = plan_for(header, 24, cache_ram=2048, checkpoint_ram=320)
    assert (plan.cache_ram_bytes, plan.snapshots) == (2 * GIB, 2) and total(plan) <= 23 * GIB
    with pytest.raises(jinfer.RequestError, match="lacking"):
        plan_for(header, 24, cache_ram=20480)


def test_too_few_snapshots_are_not_kept_quiet(header):
    assert plan_for(header, 24).warnings == []
    assert "room for only 3 snapshots" in plan_for(header, 22.42, ctx_size=65536).warnings[0]


def test_a_quantized_cache_needs_whole_blocks(tiny_file):
    with pytest.raises(jinfer.RequestError, match="q8_0 KV cache needs heads of a multiple of 32, up to 1024, not 16"):
        jinfer.LLM(tiny_file("llama"), cache_type_v="q8_0")


def test_the_engine_allocates_what_the_command_prints(tiny_file, capsys):
    plan_command.run(["-m", str(tiny_file("qwen35moe")), "-c", "999", "-ctk", "q8_0", "--json"])
    printed = json.loads(capsys.readouterr().out)["bytes"]
    with jinfer.LLM(tiny_file("qwen35moe"), ctx_size=999, cache_type_k="q8_0") as llm:
        runner = llm._engine._core.executor.runner
        assert sum(array.nbytes for array in runner.kv_caches[0].arrays) == printed["keys and values"]
        states = sum(array.nbytes for array in runner.states[0].arrays)
        assert states + llm.plan.state_bytes == printed["recurrent state"] + printed["snapshots"]
        assert runner.stages[0]._programs[512, False].memory_analysis().temp_size_in_bytes < printed["working memory"]
        weights = sum(leaf.nbytes for leaf in jax.tree.leaves(llm._engine.model.params))
        assert weights == pytest.approx(printed["weights"], rel=0.01)


def test_the_keys_that_programs_read(vision_files, capsys):
    """The command prints `Plan.parts` as its "bytes", after the weights."""
    model, projector = vision_files(QWEN, "qwen35")
    plan_command.run(["-m", str(model), "--mmproj", str(projector), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert " ".join(printed) == "device free ctx_size snapshots weights_fit bytes table_bytes devices warnings"
    (host,) = printed["devices"]
    assert " ".join(host) == "name free bytes embedding mixers feed_forwards head drafters projector shares_with"
    parts = ["weights", "keys and values", "recurrent state", "snapshots", "working memory"]
    parts += ["projector", "encoded pictures", "displaced prompts"]
    assert list(printed["bytes"]) == list(host["bytes"]) == parts


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [
        ("0::/a/b", "a", "memory.max", "anon"),
        ("5:cpu:/\n4:memory:/a/b", "memory/a", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, folder, limit, used):
    group = tmp_path / "sys/fs/cgroup" / folder
    for path, text in {
        tmp_path / "proc/self/cgroup": membership,
        group / limit: "1000\n",
        group / "memory.stat": f"{used} 300\nfile 600\n",
        group / "b/memory.max": "max\n",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(free_bytes_in_cgroups(tmp_path)) == [700]
