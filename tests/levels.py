"""The kernels that this machine can run, as test parameters. The quick tests take only the fastest.

With JINFER_KERNELS=interpret they are the Pallas kernels instead, for Ampere and for Turing.
"""

import os

import jax
import pytest

from jinfer.backends import cpu
from jinfer.ops.backend import INTERPRET, Backend
from jinfer.ops.matrix import WeightMatrix, place_matrix
from pallas_kernels.target import Target

INTERPRETED = os.environ.get("JINFER_KERNELS") == INTERPRET
TARGETS = {"ampere": Target(interpret=True), "turing": Target(capability=75, interpret=True)}
if INTERPRETED:
    FASTEST, NATIVE, EXACT, ALL = INTERPRET, [], ["ampere"], list(TARGETS)
else:
    FASTEST, *_others = cpu.levels()
    EXACT = NATIVE = [FASTEST, *(pytest.param(level, marks=pytest.mark.slow) for level in _others)]
    ALL = [*NATIVE, pytest.param("reference", marks=pytest.mark.slow)]


def backend_named(name):
    return Backend(INTERPRET, 2, TARGETS[name]) if name in TARGETS else Backend(name, threads=2)


def placed(tree, backend):
    """With its matrices as the backend loads them."""

    def place(x):
        return (
            place_matrix(jax.device_get(x.data), x.format, x.shape, backend, x.offset) if type(x) is WeightMatrix else x
        )

    return jax.tree.map(place, tree, is_leaf=lambda x: type(x) is WeightMatrix) if backend.target else tree
