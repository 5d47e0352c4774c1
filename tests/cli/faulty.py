"""`jinfer`, with steps that a test can spoil: each looks for a file in the folder that FAULTS names."""

import ctypes
import os
import time
from pathlib import Path

import jax

from jinfer.cli.main import main
from jinfer.engine.watchdog import Watchdog
from jinfer.executor.model_runner import ModelRunner

FOLDER = Path(os.environ["FAULTS"])
forward = ModelRunner.forward
progress = Watchdog._progress


def spoiled(*arguments):
    while (FOLDER / "hold").exists():
        time.sleep(0.01)
    if (FOLDER / "fail").exists():
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA error: an illegal memory access was encountered")
    if (FOLDER / "hang").exists():
        libc = ctypes.CDLL(None)
        mutex = ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)  # in native code, where no signal ends it
    return forward(*arguments)


ModelRunner.forward = spoiled
# However slow the machine, nothing counts as a hang until one is asked for.
Watchdog._progress = lambda self: progress(self) if (FOLDER / "hang").exists() else (time.monotonic_ns(),)
main()
