"""Configures the process's heap, and checks the limits that `ulimit` puts on its memory."""

import ctypes
import os
import resource

from jinfer.errors import JinferError

# Each limit's flag, and the MiB under it that the libraries need, beside those for each core's threads and buffers.
_LIMITS = {resource.RLIMIT_AS: ("-v", 704), resource.RLIMIT_DATA: ("-d", 384)}
_MIB_FOR_A_CORE = 64
_M_ARENA_MAX = -8  # from malloc.h


def share_one_heap() -> None:
    """Limits glibc to one malloc arena. It never trims those of other threads, so memory would creep up for hours."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt(_M_ARENA_MAX, 1)


def check_limits() -> None:
    """Refuses a limit that is too low for the libraries, which would abort the process where they fail to allocate."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for kind, allowed in _limits().items():
        flag, base = _LIMITS[kind]
        needed = base + cores * _MIB_FOR_A_CORE
        if allowed < needed:
            raise JinferError(
                f"`ulimit {flag}` allows only {allowed:,} MiB, and on {cores} cores jinfer needs {needed:,} MiB "
                "and room for the model"
            )
        share_one_heap()  # each further heap would take 64 MiB of address space


def describe_limits() -> str:
    """Describes the limits on this process's memory. It is empty if there are none."""
    return "; ".join(
        f"`ulimit {_LIMITS[kind][0]}` allows only {allowed:,} MiB, which may be too little"
        for kind, allowed in _limits().items()
    )


def _limits() -> dict[int, int]:
    """Gives the MiB of each limit that is set."""
    limits = {kind: resource.getrlimit(kind)[0] for kind in _LIMITS}
    return {kind: limit >> 20 for kind, limit in limits.items() if limit != resource.RLIM_INFINITY}
