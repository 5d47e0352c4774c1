"""The machine's GPUs, as their drivers count them. Nothing here makes a context on a GPU or takes its memory.

JAX and llama-server ask the same drivers, so CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER mean the same to all.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jinfer.errors import JinferError

# For each family: the names of its library, the prefix of the functions, and the one that gives the memory's size.
DRIVERS = {
    "CUDA": (("libcuda.so.1",), "cu", "DeviceTotalMem_v2"),
    "ROCm": (("libamdhip64.so", "libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so"), "hip", "DeviceTotalMem"),
}
_CAPABILITY_MAJOR = 75  # values of CUdevice_attribute
_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class GPU:
    family: str  # CUDA, ROCm, TPU, or CPU for a virtual device
    number: int
    model: str = field(default="", compare=False)
    address: str = field(default="", compare=False)
    total_bytes: int = field(default=0, compare=False)
    capability: int = field(default=0, compare=False)  # of NVIDIA's GPUs, such as 86

    @property
    def name(self) -> str:
        return f"{self.family}{self.number}"

    @classmethod
    def named(cls, name: str) -> "GPU | None":
        """What a name would stand for, whether or not there is such a GPU."""
        for family in ("CPU", *DRIVERS):
            if match := re.fullmatch(family + "(0|[1-9][0-9]{0,5})", name, re.IGNORECASE):
                return cls(family, int(match[1]))
        return None


def find_gpus() -> list[GPU]:
    return [gpu for family in DRIVERS for gpu in _enumerate(family)]


def unused_bytes(gpu: GPU) -> int | None:
    """From NVML, which counts in another order than CUDA and ignores CUDA_VISIBLE_DEVICES: hence by address."""
    nvml = library("libnvidia-ml.so.1") if gpu.family == "CUDA" else None
    if nvml is None or nvml.nvmlInit_v2():
        return None
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free and used
    failed = nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu.address.encode(), ctypes.byref(handle))
    failed = failed or nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    nvml.nvmlShutdown()
    return None if failed else int(memory[1])


@functools.cache
def library(*names: str) -> Any:
    """The first that loads, or None."""
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


def _enumerate(family: str) -> Iterator[GPU]:
    names, prefix, total_memory = DRIVERS[family]
    if (driver := library(*names)) is None or getattr(driver, prefix + "Init")(0):  # which fails if there is no GPU
        return

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(driver, prefix + function)(*arguments):
            raise JinferError(f"the {family} driver failed in {prefix}{function}, with error {status}")

    def attribute(gpu: ctypes.c_int, which: int) -> int:
        value = ctypes.c_int()
        call("DeviceGetAttribute", ctypes.byref(value), which, gpu)
        return value.value

    count, gpu, size = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    model, address = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    call("DeviceGetCount" if family == "CUDA" else "GetDeviceCount", ctypes.byref(count))
    for number in range(count.value):
        call("DeviceGet", ctypes.byref(gpu), number)
        call("DeviceGetName", model, len(model), gpu)
        call("DeviceGetPCIBusId", address, len(address), gpu)
        call(total_memory, ctypes.byref(size), gpu)
        capability = 0
        if family == "CUDA":
            capability = 10 * attribute(gpu, _CAPABILITY_MAJOR) + attribute(gpu, _CAPABILITY_MINOR)
        name = model.value.decode(errors="replace")
        yield GPU(family, number, name, address.value.decode().lower(), size.value, capability)
