"""Which kernels a model runs on, and telling the user."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from jinfer.backends.pallas.catalogue import Kernel
from jinfer.backends.self_check import prove
from jinfer.models.config import Config
from jinfer.ops.backend import Backend
from jinfer.ops.op_spec import OpSpec
from jinfer.weights.formats import BY_NAME
from jinfer.weights.header import Header

log = logging.getLogger(__name__)


def describe(header: Header, config: Config, backend: Backend) -> str:
    return f"{header.path.name}: {config.architecture}, {backend.kernels} kernels, {backend.threads} threads"


def choose_kernels(ops: Sequence[OpSpec], backend: Backend, device: Any = None) -> tuple[Backend, list[str]]:
    """The backend with those Pallas kernels that pass their check on the device, and what is left to the reference."""
    if backend.native:
        slow = [str(op) for op in ops if op.operation == "matmul" and not backend.has_kernels(BY_NAME[op.details[0]])]
    else:
        kernels = [Kernel(*op) for op in ops]
        if forms := [form for kernel in kernels for form in (kernel, kernel.for_prefill) if backend.runs(form)]:
            backend = dataclasses.replace(backend, proven=prove(forms, backend, device))
        for kernel in filter(backend.runs, kernels):
            log.info("%s: %s", kernel, "Pallas, with tensor cores" if backend.runs(kernel.for_prefill) else "Pallas")
        slow = [str(kernel) for kernel in kernels if not backend.runs(kernel)]
    if slow:
        log.warning("these run through the plain-JAX reference, which is slow: %s", ", ".join(slow))
    return backend, slow
