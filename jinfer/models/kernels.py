"""Which kernels a model runs on, and telling the user."""

import dataclasses
import logging

from jinfer.models.config import Config, is_matrix, trunk_tensors
from jinfer.ops.backend import Backend
from jinfer.ops.gpu.catalogue import EXPERTS, Kernel, attention, delta, matmul
from jinfer.ops.self_check import prove
from jinfer.weights.formats import Format
from jinfer.weights.header import Header

log = logging.getLogger(__name__)

# Without its tensor-core form, an operation's prefill runs on these.
_OTHER_PREFILLS = {"matmul": "XLA's matmul on unpacked weights", "attention": "the same"}


def choose_kernels(
    header: Header, config: Config, kv_types: tuple[str, str], backend: Backend
) -> tuple[Backend, list[str]]:
    """The backend with those Pallas kernels that pass their check, and what is left to the reference."""
    log.info("%s: %s, %s kernels, %d threads", header.path.name, config.architecture, backend.kernels, backend.threads)
    if backend.native:
        slow = [str(matmul(format)) for format in _formats(header, config) if not backend.has_kernels(format)]
    else:
        kernels = needed_kernels(header, config, kv_types)
        if forms := [form for kernel in kernels for form in (kernel, kernel.for_prefill) if backend.runs(form)]:
            backend = dataclasses.replace(backend, proven=prove(forms, backend))
        for kernel in filter(backend.runs, kernels):
            log.info("%s: %s", kernel, _describe(kernel, backend))
        slow = [str(kernel) for kernel in kernels if not backend.runs(kernel)]
    if slow:
        log.warning("these run through the plain-JAX reference, which is slow: %s", ", ".join(slow))
    return backend, slow


def needed_kernels(header: Header, config: Config, kv_types: tuple[str, str]) -> list[Kernel]:
    kernels = list(map(matmul, _formats(header, config)))
    kernels += [attention(config.head_size, config.heads // config.kv_heads, kv_types)]
    kernels += [delta(config.delta.head_size, config.delta.taps)] if config.delta else []
    return kernels + ([EXPERTS] if config.experts else [])


def _formats(header: Header, config: Config) -> list[Format]:
    matrices = (tensor for tensor in trunk_tensors(header, config) if is_matrix(tensor.name))
    return sorted({tensor.format for tensor in matrices}, key=lambda format: format.name)


def _describe(kernel: Kernel, backend: Backend) -> str:
    if kernel.operation not in _OTHER_PREFILLS or kernel.details == ("F32",):
        return "Pallas"
    prefill = "tensor-core Pallas" if backend.runs(kernel.for_prefill) else _OTHER_PREFILLS[kernel.operation]
    return f"few-row Pallas for decoding, {prefill} for prefill"
