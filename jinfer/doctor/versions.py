"""Describes the software and the machine, for a report that is safe to publish."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_PACKAGES = re.compile(r"jinfer|jax.*|libtpu|numpy|flax|gguf|tokenizers|llguidance|nvidia.(nccl|cublas|cuda.runtime).*")
# Only these are shown, since others may hold tokens, keys or addresses.
_VARIABLES = (
    *("JINFER_KERNELS", "JAX_PLATFORMS", "XLA_FLAGS", "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"),
    *("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "NCCL_P2P_DISABLE"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES"),
)
_DRIVERS = {"NVIDIA": "/sys/module/nvidia/version", "amdgpu": "/sys/module/amdgpu/version"}


def describe_machine() -> Iterator[tuple[str, str]]:
    installed = {(each.name or "").lower(): each for each in importlib.metadata.distributions()}
    packages = (f"{name} {each.version}" for name, each in sorted(installed.items()) if _PACKAGES.fullmatch(name))
    driver_versions = {name: _read(path) for name, path in _DRIVERS.items()}
    drivers = (f"{name} {version}" for name, version in driver_versions.items() if version)
    model = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    yield "packages", ", ".join(packages)
    yield "Python", platform.python_version()
    yield "system", platform.platform()
    yield "drivers", ", ".join(drivers) or "none that tells its version"
    yield "processor", f"{model[1] if model else platform.machine()}, {os.cpu_count()} threads"
    yield "memory", f"{psutil.virtual_memory().total >> 20:,} MiB"
    yield "variables", " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ) or "none"


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
