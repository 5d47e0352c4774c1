"""A crash in native code says where it was, and the process still ends by its signal."""

import signal
import subprocess
import sys

import pytest

# A kernel reads a mapped file that is cut short, as when a model is overwritten under a running server.
PROGRAM = """
import ctypes, os, resource, jax, numpy as np
import jinfer.cli.main as cli
from jinfer.backends.registry import choose_backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, WeightMatrix
from jinfer.weights.formats import BY_NAME

def multiply(backend, cut):
    data = jax.device_put(np.memmap("weights", np.uint8, "w+", shape=1 << 22))
    weights = WeightMatrix(data, BY_NAME["F32"], (1024, 1024))
    if cut:
        os.truncate("weights", 0)
    np.asarray(project(np.ones((1, 1024), np.float32), NO_NORM, [Linear(weights)], BatchRows(np.int32(1), backend))[0])

def command(_):
    multiply(choose_backend(), CUT)
    ctypes.CDLL(None).strlen(None)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cli.run = command
cli.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause", "library"),
    [
        (signal.SIGBUS, ", while the CPU kernel linear was running; a mapped file", "libkernels.so"),
        (signal.SIGSEGV, "\n", "_ctypes"),
    ],
)
def test_a_crash_prints_the_native_stack_and_pythons(tmp_path, number, cause, library):
    program = PROGRAM.replace("CUT", str(number == signal.SIGBUS))
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    native, _, python = done.stderr.partition("Fatal Python error")
    assert done.returncode == -number and native.startswith(f"jinfer: a crash in native code{cause}")
    assert library in "".join(native.splitlines()[4:]) and " in command\n" in python
