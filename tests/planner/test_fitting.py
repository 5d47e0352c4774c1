"""On the headers of the real models."""

import json
import os
import random
import re

import gguf
import pytest

import jinfer
from benchmarks.images import describe_tower
from jinfer.cli import plan as plan_command
from jinfer.devices import runtime
from jinfer.devices.assumed import assumed_machine
from jinfer.hub.convert import stored_type
from jinfer.hub.writer import write_header
from jinfer.models.vision import read_projector
from jinfer.options.devices import DeviceOptions
from jinfer.planner.plan import MIB
from jinfer.weights.header import read_header
from tests.planner.plans import GIB, describe_map, gpus, hollow, plan_on, symbols

pytestmark = pytest.mark.slow
Q8 = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    header = hollow(tmp_path_factory.getbasetemp(), "27B", "Q6")
    assert sum(tensor.nbytes for tensor in header.tensors.values()) / GIB == pytest.approx(23.6, abs=0.1)
    return header


@pytest.fixture(scope="module")
def projector(tmp_path_factory, dense):
    writer, weights = describe_tower("27B")
    path = tmp_path_factory.getbasetemp() / "hollow-mmproj.gguf"
    write_header(writer, path, [(weight, stored_type(weight, gguf.GGMLQuantizationType.BF16)) for weight in weights])
    os.truncate(path, GIB)
    return read_projector(read_header(path), dense)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return hollow(tmp_path_factory.getbasetemp(), "35B-A3B", "Q8_0")


def on_host(plan):
    """How many mixers, and how many feed-forward sublayers."""
    return tuple(symbols(plan.device_map.sublayers[kind::2]).count("h") for kind in range(2))


def refusal(*arguments, **options):
    with pytest.raises(jinfer.RequestError) as raised:
        plan_on(*arguments, **options)
    return str(raised.value)


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_the_27b_on_two_gpus(dense, projector, mode):
    small, large = (assumed_machine([size * GIB] * 2, DeviceOptions(), 64 * GIB) for size in (22, 24))
    plan = plan_on(small, dense, split_mode=mode, spec_type="draft-mtp", **Q8)
    assert (plan.context, len(plan.drafters), on_host(plan), plan.warnings) == (262_144, 1, (0, 0), [])
    plan = plan_on(large, dense, None, projector, split_mode=mode, cache_type_k="bf16", cache_type_v="bf16")
    assert plan.context >= 131_072 and on_host(plan) == (0, 0) and not plan.warnings
    assert 1.5 * GIB < plan.usage[large.devices[0]]["projector"] < 2.5 * GIB


def test_a_projector_that_does_not_fit_may_stay_on_the_host(dense, projector):
    options = {"ctx_size": 8192, "n_gpu_layers": "all", "spec_type": ()}
    machine = gpus(27.5)
    message = refusal(machine, dense, None, projector, **options)
    assert "--no-mmproj-offload" in message and "use --no-mmproj" in message
    plan = plan_on(machine, dense, None, projector, mmproj_offload=False, **options)
    assert "projector" in plan.usage[machine.host] and "projector" not in plan.usage[machine.devices[0]]


def test_no_other_partition_gives_a_longer_context(dense):
    machine = gpus(24, 12)
    options = {"checkpoint_ram": 1024, "spec_type": "draft-mtp", "n_gpu_layers": "all"}
    plan = plan_on(machine, dense, **options)
    first = symbols(plan.device_map.sublayers[::2]).count("0")
    contexts = [
        plan_on(machine, dense, tensor_split=(n, 64 - n), **options).context for n in range(first - 2, first + 3)
    ]
    assert max(contexts) == plan.context == contexts[2] > min(contexts)


def test_unlike_gpus_are_filled_in_proportion(dense):
    machine = gpus(48, 24, 16)
    plan = plan_on(machine, dense)
    fills = [plan.total(gpu) / (gpu.free_bytes - GIB) for gpu in machine.devices]
    assert plan.context == 262_144 and max(fills) - min(fills) < 0.1


def test_a_gpu_too_small_to_help_is_left_out(dense):
    plan = plan_on(gpus(24, 24, 2), dense)
    assert plan.context == plan_on(gpus(24, 24), dense).context and "CUDA2 is not used" in plan.notes[0]


def test_each_gpu_has_its_own_margin(dense):
    machine = gpus(20, 20)
    plan = plan_on(machine, dense, fit_target="4096,0")
    first, second = (plan.total(gpu) / GIB for gpu in machine.devices)
    assert 15 < first <= 16 and 19 < second <= 20


@pytest.mark.parametrize("mode", ["layer", "tensor"])
def test_as_few_layers_as_need_be_move_to_the_host(dense, mode):
    machine = gpus(10, 10)
    plan = plan_on(machine, dense, split_mode=mode)
    mixers, others = on_host(plan)
    assert 0 < mixers == others and describe_map(plan).startswith("h" + " hh" * mixers)
    assert f"{mixers} whole layers" in plan.notes[-1] and "MiB" in plan.notes[-1]
    assert "lower -ngl" in refusal(machine, dense, split_mode=mode, n_gpu_layers=64 - mixers + 1)


@pytest.mark.parametrize("options", [{}, {"split_mode": "tensor"}])
def test_experts_move_before_layers(moe, options):
    machine = gpus(12, 12)
    mixers, experts = on_host(plan_on(machine, moe, **options))
    assert mixers == 0 < experts < 40
    assert "raise --n-cpu-moe" in refusal(machine, moe, n_cpu_moe=experts - 1, **options)


def test_under_a_set_partition_each_gpu_offloads_its_own_experts(moe):
    plan = plan_on(gpus(24, 12), moe, tensor_split="1,1")
    assert re.fullmatch("0{20}h+1+", symbols(plan.device_map.sublayers[1::2]))


def test_the_default_mtp_block_gives_way_first(dense):
    machine = gpus(16, 16)
    kept = {"spec_type": "draft-mtp", "checkpoint_ram": 0}
    context = plan_on(machine, dense, **kept).context + 1000
    plan = plan_on(machine, dense, ctx_size=context)
    assert (plan.drafters, on_host(plan)) == ((), (0, 0)) and "MTP block is not used" in plan.notes[0]
    plan = plan_on(machine, dense, ctx_size=context, **kept)
    assert plan.drafters and on_host(plan) > (0, 0) and "lower -c" in plan.notes[0]


def test_without_fitting_nothing_gives_way(dense):
    assert plan_on(gpus(48), dense, fit=False).context == 262_144
    message = refusal(gpus(32), dense, fit=False)
    assert "262,144 tokens does not fit on CUDA0" in message and "--fit to on" in message


def test_a_refusal_has_the_true_shortfalls_and_only_flags_that_help(dense):
    options = {"ctx_size": 0, "n_gpu_layers": 99, "tensor_split": "1,1"}
    message = refusal(gpus(19, 21), dense, **options)
    lacking = [int(n.replace(",", "")) for n in re.findall(r"CUDA\d: ([\d,]+) MiB are lacking", message)]
    sizes = 19 + lacking[0] / 1024, 21 + lacking[1] / 1024
    assert plan_on(gpus(*sizes), dense, **options).context == 262_144
    assert "CUDA1: 1 MiB are lacking" in refusal(gpus(sizes[0], sizes[1] - 1 / 1024), dense, **options)
    assert "\n" not in message and "lower -c" in message and "q8_0" in message
    assert not re.search("-np|-ub|--cache-ram|--spec-type|moe", message)


def test_experts_may_exceed_the_hosts_memory(moe):
    plan = plan_on(gpus(16, ram=8), moe, cpu_moe=True)
    assert plan.context == 262_144 and "read from the file" in plan.warnings[0]
    assert "does not fit on CPU" in refusal(gpus(16, ram=8), moe, cpu_moe=True, cache_ram=8192)


_CHOICES = {
    "ctx_size": [0, 2048, 50_000],
    "parallel": [1, 8],
    "ubatch_size": [128, 2048],
    "cache_type_k": ["q4_0", "f32"],
    "fit_target": [(0, 0, 0, 0), (2048, 100, 512, 0)],
    "cache_ram": [0, 4096],
    "checkpoint_ram": [0, 2048],
    "spec_type": [("draft-mtp",), ()],
    "spec_draft_device": ["CUDA0", "CPU"],
    "split_mode": ["none", "tensor"],
    "tensor_split": ["1,1", "3,1,2"],
    "n_gpu_layers": [1, 30, 99],
    "n_cpu_moe": [5, 99],
    "override_tensor": [r"blk\.7\.=CPU"],
    "fit": [False],
}


def test_any_plan_fits_and_keeps_what_was_set(dense, moe):
    rng = random.Random(0)
    plans = 0
    for _ in range(40):
        given = {name: rng.choice(values) for name, values in _CHOICES.items() if rng.random() < 0.25}
        machine = gpus(*rng.choices([6, 12, 24, 48], k=rng.randint(1, 4)), ram=rng.choice([16, 128]))
        try:
            plan = plan_on(machine, rng.choice([dense, moe]), **given)
        except jinfer.RequestError as error:
            assert re.search("MiB are lacking|use -sm layer", str(error)), given
            continue
        plans += 1
        _check_memory(plan, given)
        _check_settings(plan, given)
    assert plans >= 20


def _check_memory(plan, given):
    for gpu, margin in zip(plan.machine.devices, given.get("fit_target", [1024] * 4), strict=False):
        assert sum(plan.usage.get(gpu, {}).values()) <= gpu.free_bytes - margin * MIB, given
    host = plan.usage[plan.machine.host]
    assert sum(host.values()) - host.get("weights", 0) <= plan.machine.host.free_bytes, given
    assert plan.weight_bytes >= 0.97 * sum(tensor.nbytes for tensor in plan.header.tensors.values())


def _check_settings(plan, given):
    layers = plan.config.layers
    mixers, others = (symbols(plan.device_map.sublayers[kind::2]) for kind in range(2))
    assert plan.context >= 4096 or "ctx_size" in given
    if "ctx_size" in given or "fit" in given:
        assert plan.context == (given.get("ctx_size") or 262_144), given
    if "cache_ram" in given:
        assert plan.cache_ram_bytes == given["cache_ram"] * MIB, given
    if "checkpoint_ram" in given:
        assert plan.snapshots == min(32, given["checkpoint_ram"] * MIB // plan.state_bytes), given
    if given.keys() & {"spec_type", "spec_draft_device", "fit"}:
        assert len(plan.drafters) == (given.get("spec_type") != ()), given
    if given.keys() & {"n_gpu_layers", "n_cpu_moe", "override_tensor", "fit"}:
        whole = {*range(layers - given.get("n_gpu_layers", layers)), *[7] * ("override_tensor" in given)}
        experts = range(layers)[: given.get("n_cpu_moe", 0)] if plan.config.experts else ()
        assert {i for i in range(layers) if mixers[i] == "h"} == whole, given
        assert {i for i in range(layers) if others[i] == "h"} == {*whole, *experts}, given


def test_the_command_plans_for_absent_gpus(dense, capsys, monkeypatch):
    monkeypatch.setattr(runtime, "start", None)
    monkeypatch.setattr("jinfer.loading.find_header", lambda options: dense)
    flags = ["-m", str(dense.path), "-ngl", "60", "-ts", "1,2", "--assume-devices", "16GB,2x24576MiB"]
    plan_command.run([*flags, "--device", "CUDA0,CUDA2", "--json"])
    first, second, host = json.loads(capsys.readouterr().out)["devices"]
    assert (first["name"], first["free"], first["mixers"]) == ("CUDA0", 16 * GIB - 768 * MIB, list(range(4, 24)))
    assert (second["name"], second["head"], second["drafters"], host["embedding"]) == (
        "CUDA2",
        True,
        ["draft-mtp"],
        True,
    )
    plan_command.run(flags)
    text = capsys.readouterr().out
    assert re.search(r"CUDA1 +#+\.* +[\d,]+ MiB, with 23,808 free", text) and text.isascii() and "\x1b" not in text
    assert "CUDA1 (assumed) holds layers 24-63; the head" in text and "768 MiB" in text


@pytest.mark.parametrize("text", ["24", "2x", "0x24GiB", "0GiB", "17x8GiB", "24TiB", "-1GiB", "nanGiB"])
def test_the_command_refuses_other_sizes(text):
    with pytest.raises(jinfer.RequestError, match="such as 2x24GiB"):
        plan_command.run(["-m", "absent.gguf", "--assume-devices", text])
