"""Finds the kernels that a model runs on, and tells the user."""

import logging
from collections.abc import Sequence
from typing import Any

from jinfer.models.config import Config
from jinfer.ops.backend import Backend
from jinfer.ops.op_spec import OpSpec
from jinfer.weights.header import Header

log = logging.getLogger(__name__)


def describe(header: Header, config: Config, backend: Backend) -> str:
    return f"{header.path.name}: {config.architecture}, {backend.name} kernels, {backend.threads} threads"


def choose_kernels(ops: Sequence[OpSpec], backend: Backend, device: Any = None) -> tuple[Backend, list[str]]:
    """Returns the back end with the kernels that work on the device, and the ops that fall back to the reference."""
    backend = backend.checked(ops, device)
    fallbacks = [str(op) for op in ops if not backend.supports(op)]
    if fallbacks:
        log.warning("these run through the plain-JAX reference, which is slow: %s", ", ".join(fallbacks))
    return backend, fallbacks
