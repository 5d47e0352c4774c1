import pytest

from jinfer.ops import cpu
from jinfer.ops.backend import REFERENCE, Backend


@pytest.fixture(params=cpu.levels())
def native(request):
    """Each instruction set that this processor has."""
    return Backend(request.param, threads=2)


@pytest.fixture(params=[*cpu.levels(), REFERENCE])
def backend(request):
    return Backend(request.param, threads=2)
