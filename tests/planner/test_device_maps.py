import itertools

import numpy as np
import pytest

import jinfer
from jinfer.devices.devices import Device, Machine
from jinfer.planner.partition import partition_layers
from jinfer.weights.header import read_header
from tests.planner.plans import GIB, describe_map, gpus, plan_on, symbols

TWO = gpus(8, 8)


@pytest.fixture(scope="module")
def moe(tiny_file):
    return read_header(tiny_file("qwen35moe"))


@pytest.fixture(scope="module")
def hybrid(tiny_file):
    return read_header(tiny_file("qwen35-mtp"))


@pytest.mark.parametrize(
    ("options", "device_map"),
    [
        ({}, "0 00 00 11 11 1"),
        ({"tensor_split": "3,1"}, "0 00 00 00 11 1"),
        ({"tensor_split": "0,1"}, "1 11 11 11 11 1"),
        ({"tensor_split": "1"}, "0 00 00 00 00 0"),
        ({"split_mode": "none"}, "0 00 00 00 00 0"),
        ({"split_mode": "row"}, "T TT TT TT TT T"),
        ({"split_mode": "tensor", "tensor_split": "0,5"}, "1 11 11 11 11 1"),
        ({"n_gpu_layers": 0}, "h hh hh hh hh h"),
        ({"n_gpu_layers": 2}, "h hh hh 00 11 1"),
        ({"n_gpu_layers": 99}, "0 00 00 11 11 1"),
        ({"n_gpu_layers": 1, "split_mode": "tensor"}, "h hh hh hh TT T"),
        ({"cpu_moe": True}, "0 0h 0h 1h 1h 1"),
        ({"n_cpu_moe": 3, "split_mode": "tensor"}, "T Th Th Th TT T"),
        ({"override_tensor": "exps=CUDA_Host"}, "0 0h 0h 1h 1h 1"),
        ({"override_tensor": r"blk\.[01]\.ffn_up=CUDA1,exps=CPU"}, "0 01 01 1h 1h 1"),
        ({"override_tensor": r"3\.ffn=CUDA0", "cpu_moe": True}, "0 0h 0h 1h 10 1"),
        ({"override_tensor": "token_embd=CPU,^output=CUDA0,3.attn_q=CPU", "split_mode": "tensor"}, "h TT TT TT hT 0"),
    ],
)
def test_the_options_give_the_device_map(moe, options, device_map):
    plan = plan_on(TWO, moe, **{"tensor_split": "1,1"} | options)
    assert describe_map(plan) == device_map and not plan.notes
    shapes = [plan.cache_shapes(group) for group in plan.groups]
    assert sorted(layer for cache in shapes for layer in cache.states) == [0, 1, 2]
    assert list(plan.cache_shapes(plan.device_map.group_of(2 * 3)).kv) == [3]


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"split_mode": "tensor", "tensor_split": "3,1"}, "use -sm layer"),
        ({"tensor_split": "1,1,1"}, "-ts has 3 shares"),
        ({"tensor_split": "0,0,1"}, "-ts has 3 shares"),
        ({"override_tensor": "exps=CPU,expz=CPU"}, "-ot expz=CPU matches no tensor"),
    ],
)
def test_what_has_no_effect_is_said(moe, options, note):
    (found,) = plan_on(TWO, moe, **options).notes
    assert note in found


def test_bad_placements_are_refused(moe):
    for machine, options, cause in [
        (TWO, {"override_tensor": "exps=CUDA2"}, "there is no device CUDA2"),
        (TWO, {"override_tensor": "(exps=CPU"}, "REGEX=DEVICE"),
        (gpus(8, 8, 8), {"split_mode": "tensor"}, "do not divide by 3; use -sm layer"),
    ]:
        with pytest.raises(jinfer.RequestError, match=cause):
            plan_on(machine, moe, **options)


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({}, "1"),
        ({"split_mode": "tensor"}, "T"),
        ({"split_mode": "tensor", "spec_draft_device": "CUDA1,CUDA0"}, "T"),
        ({"spec_draft_device": "CUDA0"}, "0"),
        ({"spec_draft_device": "none"}, "h"),
        ({"spec_draft_ngl": 0}, "h"),
        ({"override_tensor": "^output=CPU"}, "h"),
        ({"override_tensor": "^output=CPU", "spec_draft_ngl": "all"}, "1"),
        ({"spec_draft_override_tensor": "ffn=CPU"}, "h"),
    ],
)
def test_a_drafter_lies_whole_on_one_group(hybrid, options, place):
    assert symbols(plan_on(TWO, hybrid, **options).drafter_groups) == place


def test_a_part_of_a_drafter_becomes_all_of_it(hybrid):
    plan = plan_on(TWO, hybrid, hybrid, spec_draft_ngl=2)
    assert symbols(plan.drafter_groups) == "1" and "-ngld 2 takes all 5 layers" in plan.notes[0]


def test_virtual_devices_share_one_memory_and_take_equal_shares(moe):
    host = gpus(ram=1).host
    machine = Machine(tuple(Device(f"CPU{i}", True, GIB) for i in range(2)), host)
    plan = plan_on(machine, moe, cache_ram=-1)
    assert describe_map(plan) == "0 00 00 11 11 1" and (plan.lag, plan.pipeline_depth) == (1, 2)
    assert sum(sum(parts.values()) for parts in plan.usage.values()) == GIB * 3 // 4
    assert plan_on(Machine(machine.devices[:1], host), moe, cpu_moe=True).pipeline_depth == 0


def test_the_partition_is_the_best_of_all():
    rng = np.random.default_rng(0)
    for _ in range(20):
        costs = rng.integers(1, 99, (3, 9))
        fixed = rng.integers(0, 99, 3)
        capacities = rng.integers(99, 999, 3)

        def fullest(ends, costs=costs, fixed=fixed, capacities=capacities):
            return max((fixed[i] + costs[i, [0, *ends][i] : ends[i]].sum()) / capacities[i] for i in range(3))

        best = min(fullest([*ends, 9]) for ends in itertools.combinations(range(1, 9), 2))
        assert fullest(partition_layers(costs, fixed, capacities)) == best
