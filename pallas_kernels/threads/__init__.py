"""The model that the kernels are written in: blocks of 128 threads, each of which holds scalars."""

from pallas_kernels.threads.control import THREADS, WARP, WARPS, across, block, loop, split, thread, warp, when
from pallas_kernels.threads.launch import launch
from pallas_kernels.threads.memory import Ref, barrier, load, load_floats, store

__all__ = [
    "THREADS",
    "WARP",
    "WARPS",
    "Ref",
    "across",
    "barrier",
    "block",
    "launch",
    "load",
    "load_floats",
    "loop",
    "split",
    "store",
    "thread",
    "warp",
    "when",
]
