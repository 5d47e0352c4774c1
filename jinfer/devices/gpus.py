"""Lists the machine's GPUs through their drivers. Nothing here creates a context on a GPU or takes its memory.

JAX and llama-server ask the same drivers, so CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER mean the same to all.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jinfer.errors import JinferError


class Driver(NamedTuple):
    """How to call the driver of a family of GPUs."""

    libraries: tuple[str, ...]
    prefix: str  # All names of its functions start with this.
    device_count: str
    total_memory: str


_HIP_LIBRARIES = "libamdhip64.so", "libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so"
DRIVERS = {
    "CUDA": Driver(("libcuda.so.1",), "cu", "DeviceGetCount", "DeviceTotalMem_v2"),
    "ROCm": Driver(_HIP_LIBRARIES, "hip", "GetDeviceCount", "DeviceTotalMem"),
}
# Values of CUdevice_attribute.
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76


@dataclass(frozen=True)
class GPU:
    """An accelerator as its driver lists it, whether or not JAX has started on it."""

    family: str  # CUDA, ROCm, TPU, or CPU for a virtual device.
    number: int
    model: str = field(default="", compare=False)
    address: str = field(default="", compare=False)
    total_bytes: int = field(default=0, compare=False)
    capability: int = field(default=0, compare=False)  # An NVIDIA GPU's compute capability, such as 86.

    @property
    def name(self) -> str:
        return f"{self.family}{self.number}"

    @classmethod
    def named(cls, name: str) -> "GPU | None":
        """Parses a name such as CUDA0, whether or not there is such a GPU."""
        for family in ("CPU", *DRIVERS):
            match = re.fullmatch(family + "(0|[1-9][0-9]{0,5})", name, re.IGNORECASE)
            if match:
                return cls(family, int(match[1]))
        return None


def find_gpus() -> list[GPU]:
    return [gpu for family in DRIVERS for gpu in _enumerate(family)]


def unused_bytes(gpu: GPU) -> int | None:
    """Returns a GPU's free memory as NVML reports it, or None.

    The GPU is found by its PCI address, since NVML counts in another order than CUDA and ignores CUDA_VISIBLE_DEVICES.
    """
    nvml = load_library("libnvidia-ml.so.1") if gpu.family == "CUDA" else None
    if nvml is None or nvml.nvmlInit_v2():
        return None
    handle = ctypes.c_void_p()
    memory = (ctypes.c_ulonglong * 3)()
    status = nvml.nvmlDeviceGetHandleByPciBusId_v2(gpu.address.encode(), ctypes.byref(handle))
    if not status:
        status = nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    nvml.nvmlShutdown()
    _total, free, _used = memory
    return None if status else int(free)


@functools.cache
def load_library(*names: str) -> Any:
    """Returns the first of these shared libraries that loads, or None."""
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


def _enumerate(family: str) -> Iterator[GPU]:
    driver = DRIVERS[family]
    library = load_library(*driver.libraries)
    if library is None or getattr(library, driver.prefix + "Init")(0):  # Init fails if there is no GPU.
        return

    def call(function: str, *arguments: Any) -> None:
        status = getattr(library, driver.prefix + function)(*arguments)
        if status:
            raise JinferError(f"the {family} driver failed in {driver.prefix}{function}, with error {status}")

    def attribute(gpu: ctypes.c_int, which: int) -> int:
        value = ctypes.c_int()
        call("DeviceGetAttribute", ctypes.byref(value), which, gpu)
        return value.value

    count = ctypes.c_int()
    gpu = ctypes.c_int()
    size = ctypes.c_size_t()
    model = ctypes.create_string_buffer(256)
    address = ctypes.create_string_buffer(32)
    call(driver.device_count, ctypes.byref(count))
    for number in range(count.value):
        call("DeviceGet", ctypes.byref(gpu), number)
        call("DeviceGetName", model, len(model), gpu)
        call("DeviceGetPCIBusId", address, len(address), gpu)
        call(driver.total_memory, ctypes.byref(size), gpu)
        capability = 0
        if family == "CUDA":
            capability = 10 * attribute(gpu, _CAPABILITY_MAJOR) + attribute(gpu, _CAPABILITY_MINOR)
        name = model.value.decode(errors="replace")
        yield GPU(family, number, name, address.value.decode().lower(), size.value, capability)
