"""A crash in native code says where it was, and the process still ends by its signal."""

import signal
import subprocess
import sys

import pytest

# A kernel reads a mapped file that is cut short, as when a model is overwritten under a running server.
PROGRAM = """
import ctypes, os, resource, signal, sys, threading, jax, numpy as np
import jinfer.cli.main as cli
from jinfer.backends.registry import choose_backend
from jinfer.ops.batch import BatchRows
from jinfer.ops.linear import project
from jinfer.ops.matrix import NO_NORM, Linear, WeightMatrix
from jinfer.weights.formats import BY_NAME

def read_late(mapped):
    # It reads as soon as Python's handler has begun, as a kernel's thread does that wakes late.
    action = (ctypes.c_size_t * 32)(1)
    sigaction = ctypes.CDLL(None).sigaction
    while action[0] != signal.SIG_DFL:
        sigaction(signal.SIGBUS, None, action)
    mapped[0]

def nest(depth):
    nest(depth - 1) if depth else threading.Event().wait()

def multiply(backend, cut):
    mapped = np.memmap("weights", np.uint8, "w+", shape=1 << 22)
    weights = WeightMatrix(jax.device_put(mapped).block_until_ready(), BY_NAME["F32"], (1024, 1024))
    if cut:
        os.truncate("weights", 0)
        for _ in range(30):  # their stacks take a while to print
            threading.Thread(target=nest, args=[90], daemon=True).start()
        threading.Thread(target=read_late, args=[mapped], daemon=True).start()
    np.asarray(project(np.ones((1, 1024), np.float32), NO_NORM, [Linear(weights)], BatchRows(np.int32(1), backend))[0])

def command(_):
    multiply(choose_backend(), CUT)
    ctypes.CDLL(None).strlen(None)

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cli.run = command
cli.main() if sys.argv[1] == "command" else command(None)
"""


def crash(folder, number, way):
    arguments = [sys.executable, "-c", PROGRAM.replace("CUT", str(number == signal.SIGBUS)), way]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == -number, done.stderr
    return done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "cause", "library"),
    [
        (signal.SIGBUS, ", while the CPU kernel linear was running; {}/weights was cut short", "libkernels.so"),
        (signal.SIGSEGV, "\n", "_ctypes"),
    ],
)
def test_a_crash_prints_the_native_stack_and_pythons(tmp_path, number, cause, library):
    native, _, python = crash(tmp_path, number, "command").partition("Fatal Python error")
    assert native.startswith(f"jinfer: a crash in native code{cause.format(tmp_path)}")
    assert library in "".join(native.splitlines()[4:])
    assert " in command\n" in python


@pytest.mark.slow
def test_a_bus_error_names_the_file_in_a_program_that_uses_the_library(tmp_path):
    assert f"{tmp_path}/weights was cut short" in crash(tmp_path, signal.SIGBUS, "library")
