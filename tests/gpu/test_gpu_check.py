"""scripts/gpu-check, as far as it goes without a GPU or NVIDIA's compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.inspection import copied_shapes, inspect_kernels, largest_made, launches_by_layer

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"
OUTPUT = """Resources(smem_scratch_bytes=2048, tmem_scratch_cols=0)
.target sm_86
.visible .entry matmul_few_rows_mosaic_gpu_kernel(
	ld.global.nc.L1::no_allocate.v4.b32 {%r1, %r2, %r3, %r4}, [%rd1+0];
	ld.global.nc.L1::no_allocate.b32 %r5, [%rd2+0];
	st.shared.b32 [%rd3+0], %r6;
	st.global.b32 [%rd4+0], %r7;
}
ptxas info    : Function properties for matmul_few_rows_mosaic_gpu_kernel
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 72 registers, used 1 barriers
"""


def run(folder, only, **variables):
    command = [SCRIPT, "--only", only, "--out", folder]
    environment = os.environ | {"PYTHON": sys.executable} | variables
    status = subprocess.run(command, env=environment, cwd=folder).returncode
    return status, json.loads(next(folder.glob("*.json")).read_text()), next(folder.glob("*.md")).read_text()


def test_it_checks_times_and_reports(tmp_path):
    status, results, page = run(tmp_path, "few Q8_0")
    assert status == 0 and results["Speed"]["few Q8_0"]["share"] > 0
    assert "| few Q8_0 | GB/s" in page and "target 0.8, met False" in page


def test_without_the_kernels_it_says_so(tmp_path):
    status, _, page = run(tmp_path, "", JINFER_KERNELS="reference")
    assert status == 1 and "the Pallas kernels do not run on cpu; try --compile-only" in page


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        ("0 bytes stack", "24 bytes stack", "spills 24 bytes"),
        ("=2048", "=131072", "131072 bytes of shared memory"),
        ("sm_86", "sm_90a", "compiled for sm_90"),
        ("v4.b32", "b32 %r1;\nld.global.nc.L1::no_allocate.b32", "loads its weights as"),
        ("st.global.b32", "st.global.v4.b32", "its stores are"),
        ("ptxas info    : Used", "", "a report for 0"),
    ],
)
def test_what_compiling_refuses(good, bad, complaint):
    assert inspect_kernels(OUTPUT, "sm_86") == {"kernels": 1, "most registers": 72, "most shared KiB": 2}
    with pytest.raises(AssertionError, match=complaint):
        inspect_kernels(OUTPUT.replace(good, bad), "sm_86")


def test_a_copy_of_a_kv_cache_is_seen():
    hlo = "\nENTRY %main {\n  %p = f16[64,4,256]{2,1,0} parameter(0)\n  ROOT %c = f16[64,4,256]{2,1,0} copy(%p)\n}"
    assert largest_made(hlo) == 2 * 64 * 4 * 256 and largest_made(hlo.replace("copy", "custom-call")) == 0
    assert copied_shapes(hlo) == {(64, 4, 256)} and not copied_shapes(hlo.replace("copy", "custom-call"))


def test_launches_are_counted_by_layer():
    hlo = """
%fused {
  %n = f32[4]{0} negate(%q), metadata={op_name="jit(stage)/layer_1/neg"}
}
ENTRY %main {
  %p = f32[4]{0} parameter(0)
  %c = f32[4]{0} copy(%p)
  %k = (f32[4]{0}, s32[4]{0}) custom-call(%c), metadata={op_name="jit(stage)/layer_1/MLP/linear"}
  %g = f32[4]{0} get-tuple-element(%k), index=0, metadata={op_name="jit(stage)/layer_1/MLP/linear"}
  %f = f32[4]{0} fusion(%g), calls=%fused, metadata={op_name="jit(stage)/layer_1/neg"}
  %f.remat2 = f32[4]{0} fusion(%g), calls=%fused, metadata={op_name="jit(stage)/layer_1/neg"}
  ROOT %r = f32[4]{0} custom-call(%f), metadata={op_name="jit(stage)/layer_12/MLP/linear"}
}"""
    assert launches_by_layer(hlo) == {"other": 1, 1: 2, 12: 1, "repeated": 1}
