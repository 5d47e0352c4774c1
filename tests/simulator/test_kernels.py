"""Every kernel's PTX against the reference."""

import pytest

from benchmarks.gpu.lists import kernels as all_kernels
from tests import encoding, tiny_vision
from tests.simulator import kernels

NAMES = list(map(str, all_kernels()))
GROUP = 6  # kernels that share a process, whose start takes as long as one of them
IN_CI = {"75": ["tensor-core matmul Q4_K", "tensor-core attention 64 3 q8_0 q8_0"]}


def groups():
    for gpu in ("75", "86"):
        if gpu in IN_CI:
            yield pytest.param(gpu, IN_CI[gpu], id=f"{gpu}-in CI")
        others = [name for name in NAMES if name not in IN_CI.get(gpu, ())]
        for first in range(0, len(others), GROUP):
            yield pytest.param(
                gpu, others[first : first + GROUP], id=f"{gpu}-from {others[first]}", marks=pytest.mark.slow
            )


@pytest.mark.parametrize(("gpu", "names"), list(groups()))
def test_kernels_match_the_reference(simulator, gpu, names):
    results, launched = simulator.call(gpu, kernels.compare, names)
    assert {name: result["error"] for name, result in results.items() if "error" in result} == {}
    assert launched


@pytest.mark.parametrize(
    ("name", "pattern", "replacement"),
    [
        ("matmul Q8_0", r"dp4a\.u32\.s32", "dp4a.u32.u32"),
        pytest.param("tensor-core matmul Q8_0", r"\{(\$4), (\$5),", r"{\2, \1,", marks=pytest.mark.slow),
        pytest.param("delta-net 32 4", r"shfl\.sync\.bfly", "shfl.sync.down", marks=pytest.mark.slow),
    ],
    ids=["unsigned bytes", "swapped fragments", "another shuffle"],
)
def test_a_wrong_instruction_is_caught(simulator, name, pattern, replacement):
    result = simulator.call("86", kernels.compare_with_wrong_ptx, name, pattern, replacement)
    assert "away from the reference" in result["error"]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["75", "86"])
def test_the_vision_tower_gives_the_rows_of_transformers(simulator, vision_files, gpu):
    rows, launched = simulator.call(gpu, kernels.encode, *vision_files(tiny_vision.QWEN, type="q8_0"))
    assert encoding.distance(rows, encoding.EXPECTED[f"{tiny_vision.QWEN}-rows"]) < 0.03
    assert {"matmul_prefill", "attend_tensor_cores"} <= launched
