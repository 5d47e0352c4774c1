"""Which GPUs and which versions of JAX the Pallas kernels need."""

import functools
import logging
import os
import sys
from typing import Any

import jax

from jinfer.backends.base import REFERENCE
from jinfer.errors import JinferError
from pallas_kernels.target import Target

log = logging.getLogger(__name__)

LEAST_CAPABILITY = 75  # of the RTX 20 series
HAS_PALLAS = jax.__version_info__ >= (0, 11, 2)


@functools.cache
def target_of(device: Any) -> Target | None:
    """Returns what the Pallas kernels are built for on an accelerator, or None and a warning if it has no kernels.

    A GPU that lacks only a recent JAX is refused, unless JINFER_KERNELS asks for the reference.
    """
    version = str(getattr(device, "compute_capability", ""))  # such as 8.6, or gfx1100 on AMD's GPUs
    capability = round(10 * float(version)) if version[:1].isdigit() else 0
    if capability < LEAST_CAPABILITY:
        log.warning(
            "%s will be slow: jinfer's GPU kernels are for NVIDIA's GPUs from the RTX 20 series on", device.device_kind
        )
        return None
    if HAS_PALLAS:
        return Target(capability=capability)
    if os.environ.get("JINFER_KERNELS") == REFERENCE:
        return None
    raise JinferError(
        f"{device.device_kind} cannot be used: its kernels need JAX 0.11.2 or later, but this is {jax.__version__}; "
        f"{cuda_advice()}"
    )


def cuda_advice() -> str:
    """Says what to install for an NVIDIA GPU, and how to do without it."""
    install = "install jinfer[cuda]"
    if sys.version_info < (3, 12):
        install += " on Python 3.12 or later"
    return f"{install}, or run on the CPU with --device CPU or JAX_PLATFORMS=cpu"
