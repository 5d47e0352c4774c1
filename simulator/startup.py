"""Prepares a process for the simulated GPUs. Python imports this as it starts in the simulator's environment."""

import ctypes
import os
from typing import Any

_exists = os.path.exists


def _exists_with_gpu(path: Any) -> bool:
    return path == "/dev/nvidia0" or _exists(path)


if "GPU_SIM_RUN" in os.environ:
    # JAX starts its CUDA back end only where it finds a device file.
    os.path.exists = _exists_with_gpu
    # JAX's libraries would find NVIDIA's runtime beside them, unless one of that name is already loaded.
    ctypes.CDLL("libcudart.so.13")
