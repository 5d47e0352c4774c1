"""Which kernels a model runs on, and telling the user."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from jinfer.backends.pallas.catalogue import EXPERTS, STREAMS, Kernel, attention, delta, indexer, matmul
from jinfer.backends.self_check import prove
from jinfer.models.config import Config, is_matrix
from jinfer.ops.backend import Backend
from jinfer.weights.formats import Format
from jinfer.weights.header import Header, Tensor

log = logging.getLogger(__name__)

Part = tuple[Config, Sequence[Tensor]]  # what a device holds of the model, or of one of its drafters


def describe(header: Header, config: Config, backend: Backend) -> str:
    return f"{header.path.name}: {config.architecture}, {backend.kernels} kernels, {backend.threads} threads"


def choose_kernels(
    parts: Sequence[Part], kv_types: tuple[str, str], backend: Backend, device: Any = None
) -> tuple[Backend, list[str]]:
    """The backend with those Pallas kernels that pass their check on the device, and what is left to the reference."""
    if backend.native:
        slow = [str(matmul(format)) for format in _formats(parts) if not backend.has_kernels(format)]
    else:
        kernels = needed_kernels(parts, kv_types)
        if forms := [form for kernel in kernels for form in (kernel, kernel.for_prefill) if backend.runs(form)]:
            backend = dataclasses.replace(backend, proven=prove(forms, backend, device))
        for kernel in filter(backend.runs, kernels):
            log.info("%s: %s", kernel, "Pallas, with tensor cores" if backend.runs(kernel.for_prefill) else "Pallas")
        slow = [str(kernel) for kernel in kernels if not backend.runs(kernel)]
    if slow:
        log.warning("these run through the plain-JAX reference, which is slow: %s", ", ".join(slow))
    return backend, slow


def needed_kernels(parts: Sequence[Part], kv_types: tuple[str, str]) -> list[Kernel]:
    kernels = list(map(matmul, _formats(parts)))
    for c, tensors in parts:
        names = {tensor.name for tensor in tensors}
        roles = {role for name in names for role in name.split(".")}
        blocks = [block for block in range(c.layers + c.draft_blocks) if f"blk.{block}.attn_output.weight" in names]
        for group in sorted(set(map(c.group_of, blocks))):
            kernels.append(attention(c.head_size, c.heads // c.kv_heads, kv_types, group))
            kernels += [indexer(c.indexer.head_size, group, kv_types[0])] if c.indexer and group else []
        kernels += [delta(c.delta.head_size, c.delta.taps)] if c.delta and "ssm_out" in roles else []
        kernels += [EXPERTS] if "ffn_down_exps" in roles else []
        kernels += [STREAMS] if c.streams else []
    return list(dict.fromkeys(kernels))


def _formats(parts: Sequence[Part]) -> list[Format]:
    formats = {tensor.format for _, tensors in parts for tensor in tensors if is_matrix(tensor.name)}
    return sorted(formats, key=lambda format: format.name)
