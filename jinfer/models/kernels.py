"""Which kernels a model runs on, and telling the user."""

import dataclasses
import logging

from jinfer.models.config import Config, trunk_tensors
from jinfer.ops.backend import Backend
from jinfer.ops.gpu.catalogue import EXPERTS, Kernel, attention, delta, matmul
from jinfer.ops.self_check import prove
from jinfer.weights.formats import Format
from jinfer.weights.header import Header

log = logging.getLogger(__name__)

# Without its tensor-core form, an operation's prefill runs on these.
_OTHER_PREFILLS = {"matmul": "XLA's matmul on unpacked weights", "attention": "the few-row kernel"}


def choose_kernels(header: Header, config: Config, kv_types: tuple[str, str], backend: Backend) -> tuple[Backend, bool]:
    """The backend with the Pallas kernels that pass their check, and whether all of a prefill runs on kernels."""
    log.info("%s: %s, %s kernels, %d threads", header.path.name, config.architecture, backend.kernels, backend.threads)
    if not backend.target:
        slow = [format.name for format in _formats(header, config) if not backend.has_kernels(format)]
        _warn([f"{', '.join(slow)} weights"] if slow and backend.native else [] if backend.native else ["all operations"])
        return backend, not slow

    kernels = needed_kernels(header, config, kv_types)
    proven = prove([form for kernel in kernels for form in (kernel, kernel.for_prefill) if backend.runs(form)], backend)
    backend = dataclasses.replace(backend, proven=proven)
    for kernel in filter(backend.runs, kernels):
        log.info("%s: %s", kernel, _describe(kernel, backend))
    _warn([str(kernel) for kernel in kernels if not backend.runs(kernel)])
    return backend, all(map(backend.runs, kernels)) and not any("XLA" in _describe(k, backend) for k in kernels)


def needed_kernels(header: Header, config: Config, kv_types: tuple[str, str]) -> list[Kernel]:
    kernels = list(map(matmul, _formats(header, config)))
    kernels += [attention(config.head_size, config.heads // config.kv_heads, kv_types)]
    kernels += [delta(config.delta.head_size, config.delta.taps)] if config.delta else []
    return kernels + ([EXPERTS] if config.experts else [])


def _formats(header: Header, config: Config) -> list[Format]:
    matrices = (tensor for tensor in trunk_tensors(header, config) if is_matrix(tensor.name))
    return sorted({tensor.format for tensor in matrices}, key=lambda format: format.name)


def is_matrix(name: str) -> bool:
    return name.endswith(".weight") and not name.endswith(("norm.weight", "conv1d.weight", "rope_freqs.weight"))


def _describe(kernel: Kernel, backend: Backend) -> str:
    if kernel.operation not in _OTHER_PREFILLS or kernel.details == ("F32",):
        return "one Pallas kernel for decoding and prefill"
    prefill = "the tensor-core kernel" if backend.runs(kernel.for_prefill) else _OTHER_PREFILLS[kernel.operation]
    return f"the few-row Pallas kernel for decoding, and {prefill} for prefill"


def _warn(slow: list[str]) -> None:
    if slow:
        log.warning("%s: through the plain-JAX reference, which is slow", ", ".join(slow))
