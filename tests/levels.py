"""The kernels that this machine can run, as test parameters. The quick tests take only the fastest.

With JINFER_KERNELS=interpret they are the Pallas kernels instead, for Ampere and for Turing.
"""

import dataclasses
import os

import jax
import pytest

from jinfer.backends import cpu
from jinfer.backends.pallas.backend import INTERPRET, PallasBackend
from jinfer.backends.registry import backend_from_json
from jinfer.ops.matrix import WeightMatrix
from pallas_kernels.target import Target

INTERPRETED = os.environ.get("JINFER_KERNELS") == INTERPRET
TARGETS = {"ampere": Target(interpret=True), "turing": Target(capability=75, interpret=True)}
if INTERPRETED:
    FASTEST = INTERPRET
    NATIVE = []
    EXACT = ["ampere"]
    ALL = list(TARGETS)
else:
    FASTEST, *_others = cpu.levels()
    EXACT = NATIVE = [FASTEST, *(pytest.param(level, marks=pytest.mark.slow) for level in _others)]
    ALL = [*NATIVE, pytest.param("reference", marks=pytest.mark.slow)]


def backend_named(name):
    if name in TARGETS:
        return PallasBackend(target=TARGETS[name], threads=2)
    return backend_from_json({"name": name}, threads=2)


def is_pallas(backend):
    return isinstance(backend, PallasBackend)


def with_few_parts(backend, stripe=2):
    """Makes the GPU's attention cut a context so that a few pages have several sections, and several stripes a part."""
    if not is_pallas(backend):
        return backend
    target = dataclasses.replace(backend.target, attention_parts=4, attention_stripe=stripe, attention_section=2)
    return dataclasses.replace(backend, target=target)


def placed(tree, backend):
    """Returns the tree with its matrices as the back end loads them."""

    def is_matrix(x):
        return isinstance(x, WeightMatrix)

    def place(x):
        return backend.place(jax.device_get(x.data), x.format, x.shape, x.offset) if is_matrix(x) else x

    return jax.tree.map(place, tree, is_leaf=is_matrix) if is_pallas(backend) else tree
