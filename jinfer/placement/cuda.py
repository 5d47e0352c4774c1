"""A card's memory. JAX would take 75% of it at its start and keep that, so jinfer picks an allocator that grows as
needed, and asks NVIDIA's driver for what JAX does not offer."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

from jinfer.errors import DeviceError, JinferError
from jinfer.placement.cards import DRIVERS, library

_THEIRS = ("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")


def allocate_on_demand() -> None:
    """It has no effect once JAX has started on a device, and it keeps any setting of the user's."""
    if not any(
        name.startswith(_THEIRS) and name.endswith(("ALLOCATOR", "PREALLOCATE", "FRACTION")) for name in os.environ
    ):
        os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_CLIENT_MEM_FRACTION": "1"}
        os.environ |= {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"} if _driver() else {}


def free_bytes(device: Any) -> int:
    """What JAX may still take, less what other programs hold."""
    stats = device.memory_stats() or {}
    used = stats.get("bytes_in_use", 0)
    limits = [stats["bytes_limit"] - used] if stats.get("bytes_limit") else []
    if _is_nvidia(device):
        give_back(device)
        free = ctypes.c_size_t()
        with _context(device):
            _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
        limits.append(free.value + max(0, stats.get("pool_bytes", 0) - used))
    if not limits:
        raise JinferError(
            f"JAX does not say how much memory {device.device_kind} has; unset XLA_PYTHON_CLIENT_ALLOCATOR"
        )
    return min(limits)


def give_back(device: Any) -> None:
    """Returns the memory of arrays that are gone to the system."""
    if _is_nvidia(device) and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") == "cuda_async":
        pool = ctypes.c_void_p()
        with _context(device) as card:
            _call("cuCtxSynchronize")
            _call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), card)
            _call("cuMemPoolTrimTo", pool, ctypes.c_size_t(0))


def _is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def _driver() -> Any:
    return library(*DRIVERS["CUDA"][0])


@contextlib.contextmanager
def _context(device: Any) -> Iterator[ctypes.c_int]:
    """The card's primary context, which is the one that JAX uses."""
    card, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(card), device.local_hardware_id)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield card
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", card)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise DeviceError(f"NVIDIA's driver failed in {function}, with error {status}")
