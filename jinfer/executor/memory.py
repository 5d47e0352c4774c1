"""Reserves a plan's memory, gives it back to the system for a sleep, and checks that it is free before a wake."""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Iterable, Mapping

import jax

from jinfer.backends.registry import free_scratch
from jinfer.devices import cuda
from jinfer.devices.devices import Device, free_host_bytes, jax_device
from jinfer.errors import JinferError, UnavailableError
from jinfer.planner.plan import MIB, Plan
from jinfer.weights.mapping import MappedRows

_FLUCTUATION = 0.01  # free memory varies by this share, even while nobody takes any


def reserve(plan: Plan) -> None:
    """Takes the plan's working memory on each GPU now, so that no other program can."""
    for gpu in local_gpus(plan):
        cuda.reserve(jax_device(gpu), id(plan), plan.usage[gpu]["working memory"])


def release(plan: Plan) -> None:
    """Gives the memory of deleted arrays back to the system. The allocators would otherwise keep it."""
    gc.collect()  # the prefix tree and the loaders have cycles, and they hold arrays
    free_scratch()
    MappedRows.release_all()
    for gpu in local_gpus(plan):
        with contextlib.suppress(JinferError):  # a device that has failed has nothing to give
            cuda.release(jax_device(gpu), id(plan))
    trim_heap()


def local_gpus(plan: Plan) -> list[Device]:
    """Returns the plan's GPUs that belong to this process."""
    return [device for device in plan.memories if not device.is_host and device.process == jax.process_index()]


def trim_heap() -> None:
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
    if trim:
        trim(ctypes.c_size_t(0))


def discard(arrays: Iterable[jax.Array]) -> None:
    """Gives back the memory pages of idle host arrays that are about to be deleted.

    Of what a thread other than the main one frees, glibc keeps up to 64 MiB, even after a trim.
    """
    for array in arrays:
        for shard in array.addressable_shards:
            if shard.device.platform == "cpu":
                _discard_pages(shard.data.unsafe_buffer_pointer(), shard.data.nbytes)


def _discard_pages(address: int, size: int) -> None:
    start = address + -address % mmap.PAGESIZE
    end = (address + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def bytes_to_wake(plan: Plan) -> dict[Device, int]:
    """Returns the free bytes with which a plan that has just released its memory runs as it did.

    That is never more than is free now: the programs stay, and the plan may have left them no margin.
    """
    host = plan.machine.host
    wanted = {memory: plan.total(memory) for memory in plan.memories}
    wanted[host] -= plan.cache_ram_bytes  # which fills slowly, if ever
    if not plan.weights_fit:
        footprints = [plan.footprints[device] for device in plan.memories[host] if device in plan.footprints]
        wanted[host] -= sum(footprint.weights - footprint.copied_weights for footprint in footprints)
    return {memory: min(size, int((1 - _FLUCTUATION) * free_bytes(memory))) for memory, size in wanted.items()}


def require_free(needed: Mapping[Device, int]) -> None:
    for memory, size in needed.items():
        free = free_bytes(memory)
        if free < size:
            raise UnavailableError(
                f"it needs {-(-size // MIB):,} MiB on {memory}, where another program has left only {free // MIB:,}"
            )


def free_bytes(memory: Device) -> int:
    return free_host_bytes() if memory.is_host else cuda.free_bytes(jax_device(memory))
