"""Measures, reserves and releases GPU memory.

JAX would take 75% of a GPU's memory at its start and keep that. So jinfer picks an allocator that grows as needed, and
calls NVIDIA's driver for what JAX does not offer.
"""

import collections
import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from jinfer.devices.gpus import DRIVERS, load_library
from jinfer.errors import DeviceError, JinferError

_ALLOCATOR_PREFIXES = ("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")
# From cuda.h: three of CUmemPool_attribute, and one CUresult.
_RELEASE_THRESHOLD = 4
_RESERVED_MEMORY = 5
_USED_MEMORY = 7
_OUT_OF_MEMORY = 2
_NEVER_RELEASE = (1 << 64) - 1

# For each GPU's number, the working memory that each owner has reserved.
_working_bytes: collections.defaultdict[int, dict[object, int]] = collections.defaultdict(dict)


class ShortageError(JinferError, MemoryError):
    """Another program has taken memory that the plan counts on."""


def allocate_on_demand() -> None:
    """Selects an allocator that grows as needed, unless the user has set one. It has no effect once JAX has started."""
    for name in os.environ:
        if name.startswith(_ALLOCATOR_PREFIXES) and name.endswith(("ALLOCATOR", "PREALLOCATE", "FRACTION")):
            return
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["XLA_CLIENT_MEM_FRACTION"] = "1"
    if _driver():
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"


def free_bytes(device: Any) -> int:
    """Returns how many bytes JAX may still allocate on a device, given what other programs hold."""
    stats = device.memory_stats() or {}
    used = stats.get("bytes_in_use", 0)
    limits = [stats["bytes_limit"] - used] if stats.get("bytes_limit") else []
    if _is_nvidia(device):
        missing = _trim_pool(device)
        free = ctypes.c_size_t()
        with _context(device):
            _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
        unused_by_jax = max(0, stats.get("pool_bytes", 0) - used)
        limits.append(max(0, free.value + unused_by_jax - missing))
    if not limits:
        raise JinferError(
            f"JAX does not say how much memory {device.device_kind} has; unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return min(limits)


def reserve(device: Any, owner: object, size: int) -> None:
    """Keeps `size` bytes of working memory for an owner, beside the arrays that exist now, until it releases them."""
    _working_bytes[device.local_hardware_id][owner] = size
    try:
        _fit_pool(device)
    except ShortageError:
        release(device, owner)
        raise


def release(device: Any, owner: object) -> None:
    """Gives the memory of freed arrays back to the system, along with what the `owner` has reserved."""
    _working_bytes[device.local_hardware_id].pop(owner, None)
    _fit_pool(device)


def _fit_pool(device: Any) -> None:
    """Makes the driver's pool as large as the arrays in it and the working memory that is reserved."""
    _trim_pool(device)
    working = _total_working_bytes(device)
    if not (working and _uses_pool(device)):
        return
    block = ctypes.c_uint64()
    with _context(device) as gpu:
        _call("cuMemAllocFromPoolAsync", ctypes.byref(block), ctypes.c_size_t(working), _default_pool(gpu), None)
        _call("cuMemFreeAsync", block, None)
        _call("cuCtxSynchronize")


def _trim_pool(device: Any) -> int:
    """Shrinks the driver's pool to its arrays and the reserved working memory. Returns what it lacks for them.

    Left to itself, the pool returns its free memory at every synchronisation, where another program may take it.
    """
    if not _uses_pool(device):
        return 0
    working = _total_working_bytes(device)
    threshold = ctypes.c_uint64(_NEVER_RELEASE if working else 0)
    used = ctypes.c_uint64()
    size = ctypes.c_uint64()
    with _context(device) as gpu:
        _call("cuCtxSynchronize")
        pool = _default_pool(gpu)
        _call("cuMemPoolSetAttribute", pool, _RELEASE_THRESHOLD, ctypes.byref(threshold))
        _call("cuMemPoolGetAttribute", pool, _USED_MEMORY, ctypes.byref(used))
        _call("cuMemPoolTrimTo", pool, ctypes.c_size_t(used.value + working))
        _call("cuMemPoolGetAttribute", pool, _RESERVED_MEMORY, ctypes.byref(size))
    return max(0, used.value + working - size.value)


def _total_working_bytes(device: Any) -> int:
    return sum(_working_bytes[device.local_hardware_id].values())


def _default_pool(gpu: ctypes.c_int) -> ctypes.c_void_p:
    pool = ctypes.c_void_p()
    _call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), gpu)
    return pool


def _uses_pool(device: Any) -> bool:
    return _is_nvidia(device) and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == "cuda_async"


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def _driver() -> Any:
    return load_library(*DRIVERS["CUDA"].libraries)


@contextlib.contextmanager
def _context(device: Any) -> Iterator[ctypes.c_int]:
    """Makes the GPU's primary context current, which is the one that JAX uses, and yields the GPU's handle."""
    gpu = ctypes.c_int()
    context = ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(gpu), device.local_hardware_id)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield gpu
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", gpu)


def _call(function: str, *arguments: Any) -> None:
    status = getattr(_driver(), function)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise ShortageError("the GPU has less free memory than the plan needs")
    if status:
        raise DeviceError(f"NVIDIA's driver failed in {function}, with error {status}")
