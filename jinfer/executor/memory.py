"""Holding a plan's memory, giving it back to the system, and seeing whether it is still there to be taken again."""

import contextlib
import ctypes
import gc
import mmap
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from jinfer.backends import cpu
from jinfer.devices import cuda
from jinfer.devices.devices import Device, free_host_bytes, jax_device
from jinfer.errors import JinferError, UnavailableError
from jinfer.planner.plan import MIB, Plan
from jinfer.weights.mapping import MappedRows

_UNSTEADY = 0.01  # of free memory, even while nobody takes any


def hold(plan: Plan) -> None:
    """Takes the plan's working memory on each GPU now, so that no other program can."""
    for memory in _own_gpus(plan):
        cuda.reserve(jax_device(memory), id(plan), plan.usage[memory]["working memory"])


def give_back(plan: Plan) -> None:
    """The memory of the arrays that are gone, which the allocators would keep."""
    gc.collect()  # the prefix tree and the loaders have cycles, and they hold arrays
    cpu.free_scratch()
    MappedRows.release_all()
    for gpu in own_gpus(plan):
        with contextlib.suppress(JinferError):  # a device that has failed has nothing to give
            cuda.release(gpu, id(plan))
    trim_heap()


def own_gpus(plan: Plan) -> list[Any]:
    """JAX's devices for the GPUs of this process."""
    return list(map(jax_device, _own_gpus(plan)))


def _own_gpus(plan: Plan) -> list[Device]:
    return [each for each in plan.memories if not each.is_host and each.process == jax.process_index()]


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(ctypes.c_size_t(0))


def discard(arrays: Iterable[jax.Array]) -> None:
    """Gives back the pages of idle arrays on the host that are about to go. Of what is freed by a thread other than the
    main one, glibc keeps up to 64 MiB, trimmed or not."""
    for shard in (shard for array in arrays for shard in array.addressable_shards if shard.device.platform == "cpu"):
        start, page = shard.data.unsafe_buffer_pointer(), mmap.PAGESIZE
        if (size := (shard.data.nbytes - -start % page) // page * page) > 0:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start + -start % page), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def needs(plan: Plan) -> dict[Device, int]:
    """The free bytes with which a plan that has just given back its memory runs as it did.

    That is never more than is free now: the programs stay, and the plan may have left them no margin.
    """
    wanted = {memory: plan.total(memory) for memory in plan.memories}
    wanted[plan.machine.host] -= plan.cache_ram_bytes  # which fills slowly, if ever
    if not plan.weights_fit:
        held = (plan.footprints.get(device) for device in plan.memories[plan.machine.host])
        wanted[plan.machine.host] -= sum(each.weights - each.copied_weights for each in held if each)
    return {memory: min(size, int((1 - _UNSTEADY) * free_bytes(memory))) for memory, size in wanted.items()}


def require(needed: Mapping[Device, int]) -> None:
    for memory, size in needed.items():
        if (free := free_bytes(memory)) < size:
            raise UnavailableError(
                f"it needs {-(-size // MIB):,} MiB on {memory}, where another program has left only {free // MIB:,}"
            )


def free_bytes(memory: Device) -> int:
    return free_host_bytes() if memory.is_host else cuda.free_bytes(jax_device(memory))
