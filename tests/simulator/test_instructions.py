"""The simulator itself: its instructions, and what it refuses."""

import pytest

from tests.simulator import driver, instructions

FAULT = 70


def test_instructions_give_what_the_isa_defines(simulator):
    count, failures = simulator.call("86", instructions.check_all, ptxas=True)
    assert count > 0
    assert failures == []


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("sad.u32 o0, i0, i0, i0;", "(sad.u32): the instruction is not known"),
        ("add.sat.s32 o0, i0, i0;", "(add.sat.s32): the instruction is not known"),
        ("ld.global.mmio.b32 o0, [at_i0];", "the instruction is not known"),
        ("mov.u32 o0, %clock;", "the name %clock is not known"),
        ("add.s32 o0 i0;", "expected , but found i0"),
        ("ld.global.b32 o0, [at_i0+4];", "lane 31 accesses 4 bytes at the global address"),
        ("ld.global.b16 o0, [at_i0+1];", "which is misaligned"),
        ("st.shared.b32 [tile+4096], i0;", "at the shared address 0x1000, which is out of bounds"),
        ("setp.eq.u32 p, i0, 3; @p trap;", "the kernel traps"),
        ("setp.lt.u32 p, i0, 32; @p bar.sync 0; @!p bar.sync 1;", "barriers that the others never reach"),
        ("setp.lt.u32 p, i0, 5; @p shfl.sync.idx.b32 o0, i0, 0, 31, -1; bar.sync 0;", "some lanes wait for others"),
    ],
)
def test_a_bad_kernel_fails_the_run(simulator, body, complaint):
    done, _ = simulator.attempt("86", driver.run_alone, body)
    assert done.returncode == FAULT
    assert complaint in done.stderr


@pytest.mark.parametrize(
    "body",
    [
        "ld.shared.b32 o0, [tile];",
        "mov.u32 t0, tile; mad.lo.u32 t0, i0, 4, t0; st.shared.b32 [t0], 0;"
        "cp.async.ca.shared.global [t0], [at_i0], 4; cp.async.commit_group; cp.async.wait_group 1;"
        "ld.shared.b32 o0, [t0];",
    ],
    ids=["unwritten", "a copy that was not waited for"],
)
def test_undefined_memory_reads_as_nan(simulator, body):
    assert simulator.call("86", driver.run_alone, body) == [0xFFFFFFFF] * driver.BLOCK


def test_an_unknown_call_fails_the_run_even_from_another_process(simulator):
    child = "import ctypes; ctypes.CDLL('libcuda.so.1').cuTexObjectCreate()"
    done = simulator.run(
        "--python", "86", "-c", f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert done.returncode == FAULT
    assert done.stderr.endswith("gpu-sim: error: cuTexObjectCreate is not simulated\n")
