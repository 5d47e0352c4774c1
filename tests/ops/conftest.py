import pytest

from jinfer.ops.backend import Backend
from tests import levels


@pytest.fixture(params=levels.NATIVE)
def native(request):
    """Each instruction set that this processor has."""
    return Backend(request.param, threads=2)


@pytest.fixture(params=levels.ALL)
def backend(request):
    return Backend(request.param, threads=2)
